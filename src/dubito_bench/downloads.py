"""Downloading the public sets, checking their SHA-256, and converting them to our layout.

The digests of CIFAR-10 and SVHN are those that public code quotes for the publishers' files. The
others are of the content behind our figures, so they do not depend on how it is packed. Archives
are read in memory, and nothing is unpickled.
"""

import gzip
import hashlib
import io
import json
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache, partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, Self
from urllib.request import urlopen
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from scipy.io import loadmat

from dubito.arrays import Array
from dubito.atomic import write_atomically
from dubito.errors import InputError
from dubito_bench.datasets import ARENA

_MNIST = ("http://yann.lecun.com/exdb/mnist", "https://storage.googleapis.com/cvdf-datasets/mnist")
_FASHION = ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",)
_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
_DUN = "https://javierantoran.github.io/assets/datasets/UCI_for_sharing.zip"

_MNIST_DIGESTS = {
    "train-images-idx3": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
_FASHION_DIGESTS = {
    "t10k-images-idx3": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_ADULT_DIGESTS = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
}
_UCI_DIGESTS = {
    "boston": "07d829921a79d1e02809c9424a482c9e42c2ff970bef63b1edced3534a6d1aa7",
    "concrete": "42e854bb5bbdd09cb6568384bcdf2d47425966b5dc176a03f2aae38dff49af31",
    "energy": "8712c63b4dd3ab84daa0b387f8832979124e5c61af6ff83d5124d2df056da7e5",
    "kin8nm": "09426e764ebb1037d2743a4de194ba836301a5fd8b709344c0486f571ff81e15",
    "naval": "c0f15b2633e586ac17bb709e7cf84e12508dfd42225ba96e8be54c9eca13de47",
    "power": "f8e0fae8be55be30d3c6525be7385718c3754ea8a8cdb1c54e36b89e7965681f",
    "protein": "340f39eb5a9c9cffff2207cc101a4d4e79b277be51d2ca5828aaace6ff6d5260",
    "wine": "ca37623c2e55be510a1d238763452a104900f9046c7cf60b659f0dac67adc0b9",
    "yacht": "709a40782b83f56138d932c85d9f3f3935f1c6489e1fbd27186899ea2565c607",
}


_TIMEOUT_SECONDS = 60
_DOWNLOAD_ERRORS = (
    OSError,
    HTTPException,
    EOFError,
    zlib.error,
    BadZipFile,
    LookupError,
    ValueError,
)


def _convert_cifar10(download: bytes) -> Sequence[bytes]:
    """The training and test parts. A record is a label, then three planes of pixels."""
    with tarfile.open(fileobj=io.BytesIO(download)) as archive:
        files = {m.name: file.read() for m in archive if (file := archive.extractfile(m))}

    def part(pattern: str) -> bytes:
        batches = b"".join(files[name] for name in sorted(files) if fnmatch(name, pattern))
        records = np.frombuffer(batches, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        return _npz(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0])

    return part("*/data_batch_?.bin"), part("*/test_batch.bin")


def _convert_svhn(download: bytes) -> Sequence[bytes]:
    """The original has the image axis last, and labels the digit 0 as 10."""
    arrays = loadmat(io.BytesIO(download))
    return [_npz(np.moveaxis(arrays["X"], 3, 0), arrays["y"][:, 0] % 10)]


def _uci_content(name: str, download: bytes) -> bytes:
    """One set of the DUN authors' archive, as JSON: its rows, target last, and its test rows."""
    with zipfile.ZipFile(io.BytesIO(download)) as archive:

        def read(kind: str, file: str) -> list[Array]:
            found = (n for n in archive.namelist() if fnmatch(n, f"*/{kind}/{name}*/data/{file}"))
            in_order = sorted(found, key=lambda path: (len(path), path))  # 9 before 10
            return [np.loadtxt(io.BytesIO(archive.read(path)), ndmin=1) for path in in_order]

        (rows,), (inputs,), (target,) = (
            read("standard", f"{file}.txt") for file in ("data", "index_features", "index_target")
        )
        splits = [read(kind, "index_test_*.txt") for kind in ("standard", "gap")]
    table = rows[:, np.r_[inputs, target].astype(int)]
    tests = [[sorted(map(int, test)) for test in kind] for kind in splits]
    return json.dumps([table.tolist(), *tests]).encode()


def _convert_uci(content: bytes) -> Sequence[bytes]:
    """The table, whose columns the archive does not name, and the two kinds of split."""
    rows, *splits = json.loads(content)
    table = pd.DataFrame(rows, columns=[*(f"x{i}" for i in range(1, len(rows[0]))), "y"])
    return [table.to_csv(index=False).encode(), *(json.dumps(kind).encode() for kind in splits)]


def _npz(images: Array, labels: Any) -> bytes:
    file = io.BytesIO()
    np.savez(file, images=np.ascontiguousarray(images), labels=labels)
    return file.getvalue()


@dataclass(frozen=True)
class Download:
    """One download, and the files of the data folder that are made from it."""

    files: tuple[str, ...]
    urls: tuple[str, ...] = ()  # tried in turn
    sha256: str = ""
    content: Callable[[bytes], bytes] = bytes  # what the digest covers
    convert: Callable[[bytes], Sequence[bytes]] = lambda content: [content]
    manual: str = ""  # where to get it, if it cannot be downloaded


def _idx(name: str, sites: Sequence[str], digests: dict[str, str]) -> list[Download]:
    return [
        Download(
            (f"{name}/{stem}-ubyte.gz",),
            tuple(f"{site}/{stem}-ubyte.gz" for site in sites),
            digest,
            content=gzip.decompress,
            convert=lambda content: [gzip.compress(content, 1)],
        )
        for stem, digest in digests.items()
    ]


def _regression(name: str) -> list[Download]:
    files = tuple(f"uci/{name}.{ending}" for ending in ("csv", "splits.json", "gap-splits.json"))
    content = partial(_uci_content, name)
    return [Download(files, (_DUN,), _UCI_DIGESTS[name], content, _convert_uci)]


DOWNLOADS: dict[str, list[Download]] = {
    "mnist": _idx("mnist", _MNIST, _MNIST_DIGESTS),
    "fashion-mnist": _idx("fashion-mnist", _FASHION, _FASHION_DIGESTS),
    "cifar10": [
        Download(
            ("cifar10/train.npz", "cifar10/test.npz"),
            ("https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",),
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            convert=_convert_cifar10,
        )
    ],
    "svhn": [
        Download(
            ("svhn/test.npz",),
            ("http://ufldl.stanford.edu/housenumbers/test_32x32.mat",),
            "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
            convert=_convert_svhn,
        )
    ],
    **{name: _regression(name) for name in _UCI_DIGESTS},
    "adult": [
        Download((f"tables/{file}",), (f"{_UCI}/adult/{file}",), digest)
        for file, digest in _ADULT_DIGESTS.items()
    ],
    "heart-cleveland": [
        Download(("tables/heart-cleveland.csv",), manual="UCI's Heart Disease, with a header")
    ],
    "heart": [Download(("tables/heart.csv",), manual="Kaggle's johnsmith88/heart-disease-dataset")],
    "arena": [
        Download(
            ("arena/tables.json", *(f"arena/{name}.csv.gz" for name in ARENA)),
            manual="the arena, as results/arena-reduced.md lists it",
        )
    ],
    "car-claims": [Download(("tables/car-claims.csv.gz",), manual="dataCar of R's insuranceData")],
    "loan": [Download(("tables/loan.csv",), manual="Kaggle's ninzaami/loan-predication")],
    **{
        name: [Download((f"tables/{name}.csv.gz",), manual=source)]
        for name, source in (
            ("food-reviews", "small_fine_foods in the R package modeldata"),
            ("intents", "CLINC150, in clinc/oos-eval on GitHub"),
            ("tate", "tate_text in the R package modeldata"),
        )
    },
}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dubito"


@dataclass(frozen=True)
class DataFolder:
    """Only the cache is ever written to."""

    path: Path
    is_cache: bool

    @classmethod
    def of(cls, given: str | os.PathLike[str] | None) -> Self:
        """The folder given, else that of `DUBITO_DATA`, else the cache."""
        if named := given or os.environ.get("DUBITO_DATA"):
            return cls(Path(named).expanduser().resolve(), is_cache=False)
        return cls(cache_folder().resolve() / "data", is_cache=True)

    def provide(self, names: Iterable[str], tell: Callable[[str], None]) -> dict[str, str]:
        """See that the folder holds these sets. Returns the reason for each that it cannot."""

        @lru_cache(maxsize=1)  # nine sets come in one archive
        def fetch(url: str) -> bytes:
            tell(f"Downloading {url}")
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                return bytes(response.read())

        unavailable = {}
        for name in sorted(names, key=lambda name: DOWNLOADS[name][0].urls):
            try:
                for source in DOWNLOADS[name]:
                    self._provide(source, fetch)
            except InputError as error:
                unavailable[name] = str(error)
        return unavailable

    def _provide(self, source: Download, fetch: Callable[[str], bytes]) -> None:
        paths = [self.path / file for file in source.files]
        if not (missing := [path for path in paths if not path.is_file()]):
            return
        if source.manual:
            raise InputError(f"Get {source.manual}, and save its table as {missing[0]}.")
        if not self.is_cache:
            raise InputError(
                f"There is no {missing[0]}. Check --data and DUBITO_DATA, or leave both out, and "
                "it will be downloaded."
            )
        for path, content in zip(paths, source.convert(_verified(source, fetch)), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)


def _verified(source: Download, fetch: Callable[[str], bytes]) -> bytes:
    errors = []
    for url in source.urls:
        try:
            content = source.content(fetch(url))
        except _DOWNLOAD_ERRORS as error:
            errors.append(f"{url} failed ({error})")
            continue
        if (digest := hashlib.sha256(content).hexdigest()) == source.sha256:
            return content
        errors.append(f"{url} has SHA-256 {digest}, not {source.sha256}")
    raise InputError(
        f"Cannot get {source.files[0]}: {'; '.join(errors)}. Try again, or give a folder that "
        "holds it as --data."
    )
