"""Downloads, from a server on loopback that stands in for every maker."""

import functools
import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from dubito.cli import main
from dubito_bench.datasets import load_images, load_split
from dubito_bench.downloads import DOWNLOADS, DataFolder


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The folder that is served. Every source points at it, under its own file name."""
    folder = tmp_path / "site"
    folder.mkdir()
    server = HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def local(source):
        names = (url.rpartition("/")[2] for url in source.urls)
        return replace(
            source, urls=tuple(f"http://127.0.0.1:{server.server_port}/{n}" for n in names)
        )

    for name, sources in DOWNLOADS.items():
        monkeypatch.setitem(DOWNLOADS, name, [local(source) for source in sources])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DUBITO_DATA", raising=False)
    yield folder
    server.shutdown()
    server.server_close()


def provide(*names):
    folder, told = DataFolder.of(None), []
    return folder.path, folder.provide(names, told.append), told


def expect(name, served):
    DOWNLOADS[name] = [
        replace(DOWNLOADS[name][0], sha256=hashlib.sha256(served.read_bytes()).hexdigest())
    ]


@pytest.mark.slow
def test_real_content_passes_its_digest_and_is_fetched_once(data_dir, site):
    for file in (*data_dir.glob("fashion-mnist/t10k*"), *data_dir.glob("tables/adult.*")):
        (site / file.name).symlink_to(file)

    names = ("fashion-mnist", "adult")
    cache, unavailable, told = provide(*names)
    assert (unavailable, len(told)) == ({}, 4)
    for file in ("adult.data", "adult.test"):
        assert (cache / "tables" / file).read_bytes() == (data_dir / "tables" / file).read_bytes()
    images = [load_images(folder, "fashion-mnist", "test")[0] for folder in (cache, data_dir)]
    np.testing.assert_array_equal(*images)
    assert provide(*names)[1:] == ({}, [])


def test_the_uci_archive_gives_the_same_splits(data_dir, site):
    with zipfile.ZipFile(site / "UCI_for_sharing.zip", "w") as archive:

        def put(path, array):
            with archive.open(f"UCI_for_sharing/{path}.txt", "w") as file:
                np.savetxt(file, array)

        for name, folder in (("energy", "energy"), ("boston", "bostonHousing")):
            rows = pd.read_csv(
                data_dir / f"uci/{name}.csv", float_precision="round_trip"
            ).to_numpy()
            put(f"standard/{folder}/data/data", np.c_[rows, rows[:, 0]])  # a second target
            put(f"standard/{folder}/data/index_features", np.arange(rows.shape[1] - 1))
            put(f"standard/{folder}/data/index_target", [rows.shape[1] - 1])
            for kind, file in (("standard", "splits"), ("gap", "gap-splits")):
                for i, test in enumerate(
                    json.loads((data_dir / f"uci/{name}.{file}.json").read_text())
                ):
                    put(f"{kind}/{folder}/data/index_test_{i}", test)

    cache, unavailable, told = provide("boston", "energy")
    assert (unavailable, len(told)) == ({}, 1)
    for gap in (False, True):
        ours, theirs = (load_split(folder, "boston", 11, gap=gap) for folder in (cache, data_dir))
        np.testing.assert_array_equal(ours.X_test, theirs.X_test)
        np.testing.assert_array_equal(ours.y_train, theirs.y_train)


def test_colour_images_come_out_by_row_column_and_colour(site):
    images = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    with tarfile.open(site / "cifar-10-binary.tar.gz", "w:gz") as archive:
        for i, name in ((1, "data_batch_2"), (2, "test_batch"), (0, "data_batch_1")):
            record = bytes([i]) + b"".join(images[i, :, :, colour].tobytes() for colour in range(3))
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(record)
            archive.addfile(member, io.BytesIO(record))
    savemat(site / "test_32x32.mat", {"X": np.stack(list(images), axis=3), "y": [[10], [1], [9]]})
    expect("cifar10", site / "cifar-10-binary.tar.gz")
    expect("svhn", site / "test_32x32.mat")

    cache, _, _ = provide("cifar10", "svhn")
    np.testing.assert_equal(load_images(cache, "cifar10", "train"), (images[:2], [0, 1]))
    np.testing.assert_equal(load_images(cache, "cifar10", "test"), (images[2:], [2]))
    np.testing.assert_equal(load_images(cache, "svhn", "test"), (images, [0, 1, 9]))


def test_a_wrong_broken_or_absent_download_leaves_nothing(site):
    (site / "adult.data").write_text("something else")
    (site / "UCI_for_sharing.zip").write_text("no archive")
    cache, unavailable, _ = provide("adult", "yacht", "svhn", "loan")
    assert f"has SHA-256 {hashlib.sha256(b'something else').hexdigest()}" in unavailable["adult"]
    assert "not a zip file" in unavailable["yacht"]
    assert "404" in unavailable["svhn"]
    assert f"save its table as {cache / 'tables/loan.csv'}" in unavailable["loan"]
    assert not cache.exists()


def test_the_users_folder_is_not_added_to_and_its_runs_go_ahead(
    site, synthetic_data, tmp_path, capsys
):
    data = shutil.copytree(
        synthetic_data, tmp_path / "own", ignore=shutil.ignore_patterns("yacht.*")
    )
    options = ["--data", str(data), "--out", str(tmp_path), "--workers", "0"]
    only = ["--only", "standard/yacht/plain/0", "--only", "standard/boston/catboost/0"]
    assert main(["bench", "uci", *options, *only]) == 2
    messages = capsys.readouterr().err
    assert "1 runs of uci lack yacht. There is no" in messages
    assert "Downloading" not in messages
    assert json.loads((tmp_path / "uci.jsonl").read_text())["name"] == "standard/boston/catboost/0"
