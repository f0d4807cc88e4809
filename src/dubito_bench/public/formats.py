"""The makers' files, turned into ours. Archives are read in memory, and nothing is unpickled."""

import io
import json
import tarfile
import zipfile
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import loadmat

from dubito.arrays import Array

_HEART_HEADER = b"age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num\n"


def cifar10(download: bytes) -> Sequence[bytes]:
    """The training and test parts. A record is a label, then three planes of pixels."""
    with tarfile.open(fileobj=io.BytesIO(download)) as archive:
        files = {m.name: file.read() for m in archive if (file := archive.extractfile(m))}

    def part(pattern: str) -> bytes:
        batches = b"".join(files[name] for name in sorted(files) if fnmatch(name, pattern))
        records = np.frombuffer(batches, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        return _npz(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0])

    return part("*/data_batch_?.bin"), part("*/test_batch.bin")


def svhn(download: bytes) -> Sequence[bytes]:
    """The makers put the image's number last, and label the digit 0 as 10."""
    arrays = loadmat(io.BytesIO(download))
    return [_npz(np.moveaxis(arrays["X"], 3, 0), arrays["y"][:, 0] % 10)]


def heart(download: bytes) -> Sequence[bytes]:
    return [_HEART_HEADER + download]


def bank_content(download: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(download)) as archive:
        return archive.read("bank.csv")


def uci_content(name: str, download: bytes) -> bytes:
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


def uci(content: bytes) -> Sequence[bytes]:
    """The table, whose columns the archive does not name, and the two kinds of split."""
    rows, *splits = json.loads(content)
    table = pd.DataFrame(rows, columns=[*(f"x{i}" for i in range(1, len(rows[0]))), "y"])
    return [table.to_csv(index=False).encode(), *(json.dumps(kind).encode() for kind in splits)]


def _npz(images: Array, labels: Any) -> bytes:
    file = io.BytesIO()
    np.savez(file, images=np.ascontiguousarray(images), labels=labels)
    return file.getvalue()
