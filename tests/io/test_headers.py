"""Further rows of header, as survey tools and data loggers write them."""

import io

import pandas as pd
import pytest

from dubito import DubitoWarning, InputError
from dubito.data.table import TableSchema
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.io.tables import ReadOptions, read_table

pytestmark = pytest.mark.filterwarnings("error")

NUMBERS = [f"R_{n}x,{n % 5 + 1},{n % 2 + 1}" for n in range(40)]
WORDS = [f"R_{n}x,{('Agree', 'Neutral', 'Disagree')[n % 3]},{'YN'[n % 2]}" for n in range(40)]
TICKS = [f"R_{n}x,{n % 5 + 1},{n % 2 + 1},{'Bus' * (n % 2)}" for n in range(40)]
MEASURES = [f"R_{n}x,{n % 5},{n % 2},{n % 3},{n % 7}" for n in range(40)]
QUESTIONS = 'Response ID,"Rate the canteen,\nfrom 1 to 5",Would you come back?'
IMPORTS = ",".join(f'"{{""ImportId"":""QID{n}""}}"' for n in range(3))
FILES = [
    (["id,Q1,Q2", QUESTIONS, IMPORTS], NUMBERS),
    (["id,Q1,Q2", QUESTIONS, IMPORTS], WORDS),
    (["id,Q1,Q2", QUESTIONS], NUMBERS),
    (["id,Q1,Q2", QUESTIONS], WORDS),
    (["id,Q1,Q2", ",kg,kg", ",Avg,Max"], NUMBERS),
    (["id,Q1,Q2", ",Response,"], NUMBERS),
    (["id,Q1,Q2", *(f"note {n},low {n},high {n}" for n in range(6))], NUMBERS),
    (["id,Q1,Q2,Q3,Q4", "ID,kg,1,m,s"], MEASURES),
    (["id,Q1,Q2,Q3", ",Response,Response,Bus"], TICKS),
]


@pytest.fixture
def read(tmp_path):
    def read(lines, **options):
        (tmp_path / "table").write_text("\n".join(lines))
        return read_table(tmp_path / "table", ReadOptions(**options))

    return read


@pytest.mark.parametrize(("header", "rows"), FILES)
@pytest.mark.parametrize("options", [{}, {"header": True}])
def test_they_are_skipped_with_a_warning(read, header, rows, options):
    with pytest.warns(DubitoWarning, match=f"Skipped {len(header) - 1} more row"):
        frame = read([*header, *rows], **options)
    pd.testing.assert_frame_equal(frame, read([header[0], *rows]))


def test_they_are_skipped_above_a_single_row(read):
    with pytest.warns(DubitoWarning, match="Skipped 2 more rows.*'Response ID'"):
        assert len(read(["id,Q1,Q2", QUESTIONS, IMPORTS, NUMBERS[0]])) == 1


@pytest.mark.parametrize(("header", "rows"), FILES[:5])
def test_a_frame_that_has_them_is_refused_with_a_remedy_that_works(header, rows):
    text = "\n".join([*header, *rows])
    frame = pd.read_csv(io.StringIO(text))
    with pytest.raises(InputError, match=rf"skiprows=range\(1, {len(header)}\)"):
        TrainingSet.prepare(frame[["Q1", "Q2"]], frame["Q2"], target_type=Labels)
    frame = pd.read_csv(io.StringIO(text), skiprows=range(1, len(header)))
    assert len(TrainingSet.prepare(frame[["Q1", "Q2"]], frame["Q2"], target_type=Labels)) == 40


@pytest.mark.parametrize(
    ("first", "rows", "options"),
    [
        ("R,unknown,", NUMBERS, {}),
        ("R,unknown,2", NUMBERS, {}),
        ("R,<1,>2", NUMBERS, {}),
        ("R,***,***", NUMBERS, {"missing": ("***",)}),
        ("R,Unsure,Y", WORDS, {}),
        (",,", NUMBERS, {}),
    ],
)
def test_an_odd_first_row_of_data_is_kept(read, first, rows, options):
    assert len(read(["id,Q1,Q2", first, *rows], **options)) == 41


def test_a_row_of_the_models_own_levels_is_data_however_it_differs_from_the_next(tmp_path):
    rows = pd.DataFrame([[*"abcdefg"], *[[*"tuvwxyz"]] * 3]).add_prefix("Q")
    rows.to_csv(tmp_path / "table", index=False)
    schema = TableSchema.infer(pd.concat([rows] * 5))
    assert len(read_table(tmp_path / "table", schema=schema)) == 4
