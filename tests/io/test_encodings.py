"""Bytes to cells: the encodings of text, and the binary formats of other programs."""

import gzip
import io
import struct

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dubito import DubitoWarning, InputError
from dubito.data.table import TableSchema
from dubito.io.tables import ReadOptions, read_table


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "table").write_bytes(content)
        return read_table(tmp_path / "table", ReadOptions(**options))

    return read


def towns(names, encoding):
    return "\n".join(["n,town", *(f"{n / 7},{x}" for n, x in enumerate(names * 40))]).encode(
        encoding
    )


@pytest.mark.filterwarnings("ignore:.* is not UTF-8")
@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1254", ["ödenmiş", "gecikmiş"]),
        ("cp1250", ["Gdańsk", "Częstochowa", "Kraków"]),
        ("iso8859-2", ["Gdańsk", "Łódź", "Śląsk"]),
        ("cp1250", ["Plzeň", "České Budějovice"]),
        ("cp1250", ["Győr", "Pécs", "Hódmezővásárhely"]),
        ("cp1252", ["Málaga", "Logroño"]),
        ("cp1252", ["São Paulo", "Goiânia"]),
        ("cp1252", ["Süd", "Nord"]),
        ("cp1252", ["£1200.50", "£7.99"]),
        ("cp1252", ["5°C", "7°C"]),
        ("cp1257", ["Rīga", "Liepāja", "Jūrmala"]),
        ("cp1251", ["Москва", "Казань"]),
        ("cp932", ["はい", "いいえ"]),
        ("gbk", ["北京", "上海"]),
    ],
)
def test_a_legacy_encoding_keeps_its_letters(read, encoding, names):
    assert read(towns(names, encoding))["town"].tolist() == names * 40


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Süd", "€ price", "12 °C ±3 µg", "東京", "plain"])
def test_unicode_needs_no_warning(read, encoding, name):
    assert read(towns([name], encoding))["town"][0] == name


def test_a_guess_is_named_with_its_doubtful_letters_however_far_down_they_are(read):
    content = b"a,b\n" + b"1,a long and plain cell of text\n" * 40_000 + b"2,caf\xe9\n"
    with pytest.warns(DubitoWarning, match="was read as cp125.*'café'.*--encoding"):
        assert read(content)["b"].iloc[-1] == "café"


def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "x": [np.nan, *rng.normal(size=19)],
            "town": ["Zürich", "Bern"] * 10,
            "grade": pd.Categorical(["low", "high"] * 10),
            "day": pd.date_range("2024", periods=20, freq="9D"),
        }
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, file: frame.to_feather(file),
        lambda frame, file: frame.set_axis(frame.index**2).to_feather(file, compression="zstd"),
        lambda frame, file: frame.to_stata(file, write_index=False, version=114),
        lambda frame, file: frame.to_stata(file, write_index=False, version=118),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_feather_and_stata_are_encoded_as_their_frame_is(read, write, pack):
    write(table(), file := io.BytesIO())
    frame = read(pack(file.getvalue()))
    found, expected = (TableSchema.infer(rows).encode(rows) for rows in (frame, table()))
    assert list(frame) == list(table())
    np.testing.assert_array_equal(found.numbers, expected.numbers)
    np.testing.assert_array_equal(found.codes, expected.codes)
    with pytest.raises(InputError, match=r"unreadable (Feather|Stata)"):
        read(file.getvalue()[:300])


def test_a_stata_column_with_one_labelled_value_is_not_taken_for_a_category(read):
    ages, file = pd.DataFrame({"age": np.array([*range(20, 60), 99], np.int8)}), io.BytesIO()
    ages.to_stata(file, write_index=False, value_labels={"age": {99: "refused"}})
    with pytest.raises(InputError, match="holds numbers, but also 'refused'"):
        TableSchema.infer(read(file.getvalue()))


def sas_transport(rows):
    """A file with the number X and the text TOWN, after SAS's technical paper TS-140."""

    def header(name, digits="0" * 30):
        return f"HEADER RECORD*******{name:8}HEADER RECORD!!!!!!!{digits}  ".encode()

    def variable(kind, number, name):
        fields = struct.pack(">hhhh8s", kind, 0, 8, number, name.ljust(8))
        return (fields.ljust(84, b"\0") + struct.pack(">l", 8 * number - 8)).ljust(140, b"\0")

    def padded(content):
        return content + b" " * (-len(content) % 80)

    day = b"01JAN24:00:00:00"
    return b"".join(
        [
            header("LIBRARY") + b"SAS     SAS     SASLIB  ".ljust(64) + day + padded(day),
            header("MEMBER", "000000000000000001600000000140") + header("DSCRPTR"),
            b"SAS     T       SASDATA ".ljust(64) + day + padded(day),
            header("NAMESTR", "0000000002" + "0" * 20),
            padded(variable(1, 1, b"X") + variable(2, 2, b"TOWN")) + header("OBS"),
            padded(b"".join(x.ljust(8, b"\0") + town.ljust(8) for x, town in rows)),
        ]
    )


def test_a_sas_transport_file_keeps_its_zeros_and_asks_for_a_legacy_encoding(read):
    content = sas_transport([(b"\x41\x10", b"Bern"), (b"", b"Z\xfcrich")] * 5)
    with pytest.raises(InputError, match="--encoding"):
        read(content)
    assert read(content, encoding="cp1252")[:2].to_numpy().tolist() == [[1, "Bern"], [0, "Zürich"]]


@pytest.mark.parametrize(
    "content",
    [
        b"SQLite format 3\0" + bytes(2000),
        b"$FL2@(#) SPSS DATA FILE".ljust(64) + b"\2\0\0\0" * 200,
        b"\x93NUMPY\1\0" + np.arange(300.0).tobytes(),
        np.random.default_rng(0).bytes(5000),
        pa.record_batch({"n": range(50)}).serialize().to_pybytes(),
    ],
    ids=["sqlite", "spss", "npy", "noise", "arrow"],
)
def test_any_other_binary_file_is_no_table(read, content):
    with pytest.raises(InputError, match="is not a table"):
        read(content)
