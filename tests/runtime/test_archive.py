import zipfile

import pytest

from dubito.errors import InputError
from dubito.runtime.archive import read_archive, write_archive


@pytest.mark.parametrize(("member", "megabytes"), [("manifest.json", 13), ("weights", 70)])
def test_a_swollen_file_is_refused_from_its_headers(tmp_path, monkeypatch, member, megabytes):
    members = {"manifest.json": b"{}", member: bytes(megabytes * 2**20)}
    with zipfile.ZipFile(tmp_path / "model", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        for name, content in members.items():
            file.writestr(name, content)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(InputError, match="would unpack to"):
        read_archive(tmp_path / "model", ("weights",))


def test_a_true_model_that_compresses_as_well_can_be_read_back(tmp_path):
    notes = " " * 13 * 2**20
    write_archive(tmp_path / "model", {"notes": notes}, {})
    assert read_archive(tmp_path / "model", ())[0]["notes"] == notes
