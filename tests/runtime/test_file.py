import hashlib
import json
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import pytest
import safetensors.numpy
from pandas.testing import assert_frame_equal

from dubito.errors import InputError
from dubito.runtime import archive
from dubito.runtime.file import load_model, save_model


@pytest.fixture
def saved(classifier, tmp_path):
    save_model(classifier, tmp_path / "model.dubito")
    return tmp_path / "model.dubito"


def read(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def rewrite(path, changes, *, sign):
    """Change members; with `sign`, make the digests match again."""
    members = read(path) | changes
    if sign:
        names = sorted(members.keys() - {"SHA256SUMS"})
        lines = [f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in names]
        members["SHA256SUMS"] = "".join(lines)
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


def manifest_with(path, **changes):
    return {"manifest.json": json.dumps(json.loads(read(path)["manifest.json"]) | changes).encode()}


def test_a_reloaded_model_is_the_same(model, people, tmp_path):
    first, second, table = tmp_path / "first", tmp_path / "second", people(500, seed=9)[0]
    model = replace(model, settings={"effort": "quick"})
    save_model(model, first)
    loaded = load_model(first)
    assert_frame_equal(loaded.assess(table), model.assess(table), rtol=1e-12, atol=1e-14)
    assert loaded.acceptance() == model.acceptance()
    for part in ("architecture", "record", "settings", "held_out_scores"):
        assert getattr(loaded, part) == getattr(model, part)
    save_model(loaded, second)
    assert first.read_bytes() == second.read_bytes()


def test_a_file_cannot_supply_the_pickled_module(saved):
    rewrite(saved, manifest_with(saved, module={"graph": "network.onnx"}), sign=True)
    assert load_model(saved).module is None


def test_the_file_holds_no_training_row(fit, people, tmp_path):
    table, _, values = people(100, seed=0)
    model = fit(table, values)
    save_model(model, tmp_path / "model")
    arrays = safetensors.numpy.load(read(tmp_path / "model")["calibration.safetensors"])
    stored = np.concatenate([array.ravel() for array in arrays.values()])
    cells = model.schema.encode(table).numbers
    assert not np.isin(stored.astype(np.float32), cells[cells != 0]).any()
    assert not np.isin(stored, values).any()


@pytest.mark.parametrize("share", [0.001, 0.5, 0.9999])
def test_a_truncated_file_is_refused(saved, share):
    content = saved.read_bytes()
    saved.write_bytes(content[: int(share * len(content))])
    with pytest.raises(InputError, match="cut short"):
        load_model(saved)


@pytest.mark.slow
def test_a_flipped_bit_is_refused_or_changes_no_member(saved):
    content, members, rng = saved.read_bytes(), read(saved), np.random.default_rng(0)
    headers = [*range(60), *range(len(content) - 350, len(content), 3)]
    for position in [*headers, *rng.integers(len(content), size=30)]:
        altered = bytearray(content)
        altered[position] ^= 1 << rng.integers(8)
        saved.write_bytes(altered)
        try:
            load_model(saved)
        except InputError:
            continue
        assert read(saved) == members


def test_an_edited_or_added_member_is_refused(saved):
    rewrite(saved, manifest_with(saved, coverage=0.5), sign=False)
    with pytest.raises(InputError, match="digests"):
        load_model(saved)
    rewrite(saved, {"../extra": b""}, sign=True)
    with pytest.raises(InputError, match="should hold just"):
        load_model(saved)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 4}, "newer format 4.*Upgrade"),
        ({"format": "other"}, "not a dubito model"),
        ({"detector": {"record": "os.system", "fields": {}}}, "unknown"),
        ({"coverage": 7}, "coverage"),
        ({"schema": None}, "damaged"),
    ],
)
def test_a_signed_but_wrong_manifest_is_refused(saved, changes, cause):
    rewrite(saved, manifest_with(saved, **changes), sign=True)
    with pytest.raises(InputError, match=cause):
        load_model(saved)


@pytest.mark.parametrize(
    ("part", "field"), [("task", "bounds"), ("detector", "unit"), ("network", "component_weights")]
)
@pytest.mark.parametrize("value", [[1.0], None])
def test_a_field_of_the_wrong_type_is_refused_at_loading(regressor, tmp_path, part, field, value):
    save_model(regressor, path := tmp_path / "model")
    record = json.loads(read(path)["manifest.json"])[part]
    record["fields"][field] = value
    rewrite(path, manifest_with(path, **{part: record}), sign=True)
    with pytest.raises(InputError, match="damaged"):
        load_model(path)


def test_a_graph_with_external_data_is_refused(saved, monkeypatch):
    monkeypatch.chdir(saved.parent)
    graph = onnx.load_from_string(read(saved)["network.onnx"])
    onnx.save(graph, "split.onnx", save_as_external_data=True, location="weights.bin")
    rewrite(saved, {"network.onnx": saved.with_name("split.onnx").read_bytes()}, sign=True)
    with pytest.raises(InputError, match="external data"):
        load_model(saved)


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", pickle.dumps({"weights": 1})])
def test_a_foreign_file_is_refused(saved, content):
    saved.write_bytes(content)
    with pytest.raises(InputError, match="not a dubito model"):
        load_model(saved)


def test_a_foreign_zip_and_a_missing_file_are_refused(tmp_path):
    np.savez(tmp_path / "arrays.npz", np.zeros(3))
    with pytest.raises(InputError, match="not a dubito model"):
        load_model(tmp_path / "arrays.npz")
    with pytest.raises(InputError, match="No such file"):
        load_model(tmp_path / "absent")


@pytest.mark.parametrize("limit", ["LARGEST_UNPACKED", "LARGEST_MANIFEST"])
def test_size_limits_hold_for_loading_and_saving(classifier, saved, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 1000)
    with pytest.raises(InputError, match="limit is 1,000"):
        load_model(saved)
    with pytest.raises(InputError, match="limit is 1,000"):
        save_model(classifier, saved)
