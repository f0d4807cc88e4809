"""Seeded fuzzing of what reads other people's bytes. DUBITO_FUZZ_SECONDS makes each run longer.

Every input must either be read or be refused with an InputError.
"""

import hashlib
import io
import json
import os
import random
import time
import zipfile
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dubito.data.table import TableSchema
from dubito.data.targets import Labels, Quantity, infer_task, missing_targets
from dubito.errors import InputError
from dubito.io.tables import read_table
from dubito.runtime.file import Codec, load_model

pytestmark = pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")

FORMATS = Path(__file__).parent / "formats"
FORMS = (
    *("##", "#.##", "#,###.##", "#.###,#", "$(#,###.##)", "##,# €", "#%", "#e##", "##.# kg"),
    *("# days ##:0#:0#", "P#DT#H", "#h #m", "20##-0#-1#", "1#/0#/20##", "# Mar 20## 1#:0# PM"),
    *("20##-0#-1#T1#:0#:0#+0#:00", "19##-Q2", "20##M0#", "20##-W1#", "00###", "yes", "a#"),
)
PIECES = (
    *"09.,-+()%$€¥:/ eETqQmwz\"';\t\n\r\0\u0663\uff11\xb2\u2212\u0130\ufeff\xa0",
    *(
        "",
        "inf",
        "nan",
        "NA",
        "1e999",
        "9" * 25,
        "9" * 5000,
        "0000",
        "days",
        "sept",
        "th",
        "\ud800",
    ),
)
JSON_VALUES = (None, True, -1, 0, 2**63, 1e308, float("nan"), "", "x", [], {}, [[]], "U99999999")


def fuzz(attempt, rounds):
    """Runs `attempt` on one seed after another, and names a seed for each kind of crash."""
    end, crashes = time.monotonic() + float(os.environ.get("DUBITO_FUZZ_SECONDS", 0)), {}
    for seed in count():
        if seed >= rounds and time.monotonic() > end:
            break
        try:
            attempt(random.Random(seed))
        except InputError:
            pass
        except Exception as error:
            crashes.setdefault(repr(error)[:50], (seed, repr(error)[:200]))
    print(f"{seed:,} inputs")
    assert not crashes, "\n".join(map(str, crashes.values()))


def edited(rng, text):
    at = rng.randrange(len(text) + 1)
    return text[:at] + rng.choice(PIECES) + text[at + rng.randrange(3) :]


def cells(rng, form, faults):
    texts = ["".join(rng.choice("0123456789") if c == "#" else c for c in form) for _ in range(16)]
    for _ in range(faults):
        row = rng.randrange(len(texts))
        texts[row] = edited(rng, texts[row])
    return texts


def flipped(rng, content):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 4])):
        at = rng.randrange(min(len(content), rng.choice([300, 5000, 10**9])))
        content[at : at + rng.choice([1, 1, 1, 8])] = rng.randbytes(1)
    return bytes(content)


def test_cells():
    def attempt(rng):
        form = rng.choice(FORMS)
        form = edited(rng, form) if rng.random() < 0.3 else form
        first, second = (
            pd.DataFrame({"x": cells(rng, form, rng.randrange(3))}, dtype=object) for _ in range(2)
        )
        if rng.random() < 0.2:
            y = first["x"][~missing_targets(first["x"])]
            kind = Labels if infer_task(y)[0] == "classification" else Quantity
            assert len(kind.infer(y).encode(y)) == len(y)
        kind = rng.choice([None, None, None, "number", "date", "category"])
        schema = TableSchema.infer(first, kind and {"x": kind}, rng.choice([(), ("9", "NA")]))
        saved = Codec().decode(json.loads(json.dumps(Codec().encode(schema))))
        try:
            tables = schema.encode(first), saved.encode(first)
        except InputError as error:
            raise AssertionError(f"its own training rows: {error}") from error
        np.testing.assert_array_equal(tables[0].numbers, tables[1].numbers)
        np.testing.assert_array_equal(tables[0].codes, tables[1].codes)
        assert not np.isinf(schema.encode(second).numbers).any()

    fuzz(attempt, rounds=200)


def test_files(tmp_path):
    def attempt(rng):
        table = pd.DataFrame({name: cells(rng, rng.choice(FORMS), 0) for name in "abc"})
        file, kind = io.BytesIO(), rng.choice(["csv"] * 6 + ["json", "parquet", "xlsx"])
        if kind == "parquet":
            table.to_parquet(file)
        elif kind == "xlsx":
            table.to_excel(file, index=False)
        else:
            csv = table.to_csv(index=False, sep=rng.choice(",;\t"), header=rng.random() < 0.8)
            text = csv if kind == "csv" else table.to_json(orient="records", lines=True)
            text = edited(rng, edited(rng, text))
            file.write(text.encode(rng.choice(["utf-8", "utf-16", "cp1252"]), errors="replace"))
        is_flipped = kind in ("parquet", "xlsx") or rng.random() < 0.3
        content = flipped(rng, file.getvalue()) if is_flipped else file.getvalue()
        (tmp_path / "table").write_bytes(content)
        frame = read_table(tmp_path / "table")
        assert len(TableSchema.infer(frame).encode(frame)) == len(frame)

    fuzz(attempt, rounds=60)


@pytest.mark.slow
def test_model_files(tmp_path):
    """The digests are made to match, or they would stop every change before it is parsed."""
    paths = sorted(FORMATS.glob("*/table-*.dubito"))

    def attempt(rng):
        path = rng.choice(paths)
        with zipfile.ZipFile(path) as file:
            members = {name: file.read(name) for name in sorted(file.namelist())}
        del members["SHA256SUMS"]
        if rng.random() < 0.6:
            members["manifest.json"] = with_one_value_changed(rng, members["manifest.json"])
        else:
            name = rng.choice(sorted(members))
            members[name] = flipped(rng, members[name])
        sums = [f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in members.items()]
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as file:
            for name, data in (members | {"SHA256SUMS": "".join(sums)}).items():
                file.writestr(zipfile.ZipInfo(name), data)
        content = flipped(rng, content.getvalue()) if rng.random() < 0.1 else content.getvalue()
        (tmp_path / "model").write_bytes(content)
        rows = pd.read_csv(path.with_suffix(".rows.csv"))
        with np.errstate(all="ignore"):
            assert len(load_model(tmp_path / "model").assess(rows)) == len(rows)

    fuzz(attempt, rounds=60)


def with_one_value_changed(rng, manifest):
    parent = root = json.loads(manifest)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
            break
        parent = parent[key]
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = rng.choice(JSON_VALUES)
    return json.dumps(root).encode()
