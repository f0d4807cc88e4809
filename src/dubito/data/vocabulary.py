"""Which spellings mean the same: one category, or one of the user's markers for a gap."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from numbers import Real
from typing import Any, final

import numpy as np
import pandas as pd

from dubito.arrays import Bools
from dubito.data.cells import TRUTHS, Cells, Dialect, spell
from dubito.data.dates import read_date
from dubito.data.names import listed
from dubito.data.numerals import HALF_WIDTH, read_numeral
from dubito.errors import InputError

_WHOLE = re.compile(r"([-+]?[0-9]+)(?:[.,]0{1,2})?")
_DECIMAL = re.compile(r"[-+]?[0-9]*[.,][0-9]+(?:e[-+]?[0-9]+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ t]\d\d:\d\d:\d\d)?")
_TRUTHS_AND_DIGITS = {**TRUTHS, "1": True, "0": False}


@final
class Vocabulary:
    """Finds a level by exact match, or else by looser matches for as long as they are unique."""

    def __init__(self, levels: Sequence[str]) -> None:
        keys: list[Callable[[str], str]] = [str, _by_form, str.casefold, _by_value]
        if are_truths(levels) or sorted(map(_by_value, levels)) == ["0", "1"]:
            keys.append(_by_truth)
        self._lookups = [(key, _unique_positions(map(key, levels))) for key in keys]

    def find(self, text: str) -> int | None:
        """The position of the level that this spelling means."""
        for key, positions in self._lookups:
            if (position := positions.get(key(text))) is not None:
                return position
        return None


def marker_list(missing: Any) -> list[Any]:
    """The values of the argument `missing`, which may be a single one."""
    is_many = isinstance(missing, Iterable) and not isinstance(missing, str | bytes | Mapping)
    values = list(missing) if is_many else [missing]
    if not all(value is None or isinstance(value, str | Real | date) for value in values):
        raise InputError(f"missing must list text or numbers, as ('***', -200), not {missing!r}.")
    return [value for value in values if not pd.isna(value)]


def as_markers(missing: Any) -> tuple[str, ...]:
    """The argument `missing` as text, in a fixed order."""
    return tuple(sorted({*map(spell, marker_list(missing))} - {""}))


def marker_numbers(markers: Iterable[str]) -> list[float]:
    """The markers that are numbers, each also as float32 holds it."""
    numbers = np.array([read_numeral(_by_value(text))[0] for text in markers])
    with np.errstate(over="ignore"):
        both = np.append(numbers, numbers.astype(np.float32))
    return sorted({*both[~np.isnan(both)].tolist()})


def marked(column: pd.Series, markers: Sequence[str]) -> Bools:
    """[row] whether the cell is one of these markers, or of those given for its file."""
    keys = {*map(_by_value, (*markers, *Dialect.of(column).missing))}
    if not keys or column.dtype.kind == "b":
        return np.zeros(len(column), bool)
    if column.dtype.kind in "iuf":
        return np.isin(column.to_numpy(np.float64, na_value=np.nan), marker_numbers(keys))
    cells = Cells.of(column)
    return np.array([_by_value(text) in keys for text in cells.spellings])[cells.index]


def without_markers(column: pd.Series, markers: Sequence[str]) -> pd.Series:
    """The column with a gap in place of each marker."""
    is_marked = marked(column, markers)
    if not is_marked.any():
        return column
    # Whole numbers must not become floats, which would make other labels of them.
    is_whole = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu"
    return (column.convert_dtypes() if is_whole else column).mask(is_marked)


def are_truths(spellings: Iterable[str]) -> bool:
    """Whether these are all words for yes and no, and not letters of a code such as F, N, T."""
    folded = {text.lower() for text in spellings}
    letters = {text for text in folded if len(text) == 1}
    return bool(folded) and folded <= TRUTHS.keys() and (letters <= {*"yn"} or letters <= {*"tf"})


def merge_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Maps each spelling to its level, which takes the commonest of its spellings."""
    key: Callable[[str], str] = _by_form
    if are_truths(counts):
        key = _by_truth
    elif _case_is_noise(counts):
        key = _by_word
    commonest: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        commonest.setdefault(key(text), text)
    return {text: commonest[key(text)] for text in counts}


def count_levels(counts: Mapping[str, int]) -> Counter[str]:
    """How many rows hold each level."""
    levels: Counter[str] = Counter()
    for text, level in merge_spellings(counts).items():
        levels[level] += counts[text]
    return levels


def case_twin_notes(place: str, levels: tuple[str, ...]) -> list[str]:
    """A note on the first levels that differ only in letter case, if there are any."""
    return [
        f"{place} has {listed(twins)}, which differ only in letter case and are kept apart."
        for twins in case_twins(levels)[:1]
    ]


def case_twins(spellings: Iterable[str]) -> list[list[str]]:
    """The sets of spellings that differ only in letter case."""
    groups = defaultdict(list)
    for text in spellings:
        groups[text.casefold()].append(text)
    return [sorted(group) for group in groups.values() if len(group) > 1]


def _case_is_noise(spellings: Iterable[str]) -> bool:
    """True if a whole word comes in two cases. Codes such as AaBb and AAbb are not words."""
    for twins in case_twins(spellings):
        word = twins[0]
        irregular = set(twins) - {word.lower(), word.upper(), word.title(), word.capitalize()}
        if _is_word(word.lower()) and len(irregular) <= 1:
            return True
    return False


def _is_word(text: str) -> bool:
    """Male, bad and no are words. Aaa, Baa1 and M are codes, whose case may carry meaning."""
    letters = [character for character in text if character.isalpha()]
    return len(letters) > 3 or len(set(letters)) == 3 or text == "no"


def _by_form(text: str) -> str:
    """One form for 1, 1.0 and 1,00, and for wide and narrow letters."""
    text = text.translate(HALF_WIDTH)
    match = _WHOLE.fullmatch(text)
    return match[1] if match else text


def _by_word(text: str) -> str:
    return _by_form(text).casefold()


def _by_value(text: str) -> str:
    """One form for what other programs make of a cell: 007 and 7, 1.50 and 1,5, "a." and "a"."""
    text = _by_word(text.removesuffix("."))
    if _WHOLE.fullmatch(text):
        return "-" * text.startswith("-") + (text.lstrip("+-0") or "0")
    if _DECIMAL.fullmatch(text):
        return repr(read_numeral(text.replace(",", "."))[0]).removesuffix(".0")
    if _ISO_DATE.fullmatch(text) and not math.isnan(moment := read_date(text)[0]):
        return f"{moment} s"
    return text


def _by_truth(text: str) -> str:
    value = _by_value(text)
    return str(_TRUTHS_AND_DIGITS.get(value, value))


def _unique_positions(keys: Iterable[str]) -> dict[str, int | None]:
    positions: dict[str, int | None] = {}
    for position, key in enumerate(keys):
        positions[key] = None if key in positions else position
    return positions
