import errno
import os
import subprocess
import sys

import pytest

from dubito.atomic import check_writable, replacing, write_atomically
from dubito.errors import InputError


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "model.dubito"
    path.write_bytes(b"old")
    return path


def test_replaces_the_content_and_keeps_the_mode(old):
    old.chmod(0o600)
    write_atomically(old, b"new")
    assert old.read_bytes() == b"new"
    assert old.stat().st_mode & 0o777 == 0o600
    assert list(old.parent.iterdir()) == [old]


def test_a_full_disk_leaves_the_old_file_and_no_draft(old, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(old, b"new")
    assert old.read_bytes() == b"old"
    assert list(old.parent.iterdir()) == [old]


def test_a_process_that_dies_while_writing_leaves_the_old_file(old):
    script = (
        "import os, sys; from dubito.atomic import replacing\n"
        "with replacing(sys.argv[1]) as file: file.write(b'half'); file.flush(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, old], check=False).returncode == 9
    assert old.read_bytes() == b"old"


def test_a_link_stays_a_link(old):
    link = old.with_name("latest")
    link.symlink_to(old)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert old.read_bytes() == b"new"


def test_a_pipe_is_written_into(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"rows")
        assert reader.read() == b"rows"
    assert pipe.is_fifo()


def test_checking_a_path_changes_nothing(old):
    check_writable(old)
    check_writable(old.with_name("new"))
    assert list(old.parent.iterdir()) == [old]
    assert old.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "is a folder"),
        ("new/", "is a folder"),
        ("absent/model", "no folder"),
        ("x" * 300, "long"),
    ],
)
def test_a_bad_path_is_refused(tmp_path, name, cause):
    path = f"{tmp_path}/{name}"
    with pytest.raises(InputError, match=cause):
        check_writable(path)
    with pytest.raises(InputError, match=cause), replacing(path):
        pass
