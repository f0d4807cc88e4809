import errno
import os
import subprocess
import sys
from pathlib import Path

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
    with pytest.raises(OSError, match=r"No space.*model\.dubito"):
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


def test_a_new_file_has_the_usual_mode(tmp_path):
    write_atomically(tmp_path / "ours", b"")
    (tmp_path / "usual").write_bytes(b"")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_it_waits_for_a_file_that_another_program_has_open(old, monkeypatch):
    """As on Windows, which refuses to replace it meanwhile."""
    rename, waits = Path.replace, []

    def refusing_twice(draft, destination):
        if len(waits) < 2:
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(draft, destination)

    monkeypatch.setattr(Path, "replace", refusing_twice)
    monkeypatch.setattr("time.sleep", waits.append)
    write_atomically(old, b"new")
    assert (old.read_bytes(), len(waits)) == (b"new", 2)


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
