"""Which spellings mean the same: one category, or one of the user's markers for a gap."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from itertools import product
from numbers import Real
from typing import Any, final

import numpy as np
import pandas as pd

from dubito.arrays import Bools
from dubito.data.cells import TRUTHS, Cells, Dialect, spell
from dubito.data.dates import read_date
from dubito.data.names import grouped, listed
from dubito.data.numerals import HALF_WIDTH, read_numeral
from dubito.errors import InputError

_WHOLE = re.compile(r"([-+]?[0-9]+)(?:[.,]0{1,2})?")
_DECIMAL = re.compile(r"[-+]?[0-9]*[.,][0-9]+(?:e[-+]?[0-9]+)?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ t]\d\d:\d\d:\d\d)?")
_COMMON = 4  # so many rows of one spelling for each of another make that a slip
_TRUTHS_AND_DIGITS = {**TRUTHS, "1": True, "0": False}


@final
class Vocabulary:
    """Finds a level by exact match, or else by looser matches for as long as they are unique."""

    def __init__(self, levels: Sequence[str], *, folds_i: bool = True) -> None:
        keys: list[Callable[[str], str]] = [str, _by_form, str.casefold, _by_value]
        keys += [_by_word] * folds_i
        if are_truths(levels) or sorted(map(_by_value, levels)) == ["0", "1"]:
            keys.append(_by_truth)
        self._lookups: dict[Callable[[str], str], dict[str, list[int]]] = {key: {} for key in keys}
        for (key, positions), (i, level) in product(self._lookups.items(), enumerate(levels)):
            positions.setdefault(key(level), []).append(i)

    def find(self, text: str) -> int | None:
        """The position of the level that this spelling means."""
        for key, positions in self._lookups.items():
            if len(found := positions.get(key(text), [])) == 1:
                return found[0]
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
    return cells.where(lambda text: _by_value(text) in keys)[cells.index]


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
    """Maps each spelling to its level: the commonest of those that `Vocabulary` takes for it."""
    is_boolean = are_truths(text.removesuffix(".") for text in counts)
    key = _by_truth if is_boolean else _by_word if _case_is_noise(counts) else _by_form
    commonest: dict[str, str] = {}
    levels = {}
    for text in sorted(counts, key=lambda x: (is_boolean and x.endswith("."), -counts[x], x)):
        bare = text.removesuffix(".")
        level = commonest.setdefault(_by_value(bare) if bare.isdecimal() else key(bare), text)
        # Codes such as 01 and 001 may differ, so only a rare one joins the other.
        is_apart = (
            key(bare) != key(level.removesuffix(".")) and _COMMON * counts[text] > counts[level]
        )
        levels[text] = commonest.setdefault(f" {key(bare)}", text) if is_apart else level
    vocabulary = Vocabulary(common := [x for x in commonest.values() if counts[x] >= _COMMON])
    for text in levels:
        if counts[levels[text]] == 1 and (found := vocabulary.find(text)) is not None:
            levels[text] = common[found]
    return levels


def case_twin_notes(place: str, levels: tuple[str, ...]) -> list[str]:
    """A note on the first levels that differ only in letter case, if there are any."""
    return [
        f"{place} has {listed(twins)}, which differ only in letter case and are kept apart."
        for twins in case_twins(levels)[:1]
    ]


def case_twins(spellings: Iterable[str]) -> list[list[str]]:
    """The sets of spellings that differ only in letter case."""
    return [sorted(group) for group in grouped(spellings, _folded).values() if len(group) > 1]


def _case_is_noise(spellings: Iterable[str]) -> bool:
    """True if a word such as Male, bad or no comes in two cases. Aaa, Baa1 and AaBb are codes."""
    for twins in case_twins({text.removesuffix(".") for text in spellings}):
        letters = [character for character in _folded(twins[0]) if character.isalpha()]
        is_word = len(letters) > 3 or len(set(letters)) == 3 or twins[0].lower() == "no"
        irregular = [x for x in twins if x not in (x.lower(), x.upper(), x.title(), x.capitalize())]
        if is_word and len(irregular) <= 1:
            return True
    return False


def _by_form(text: str) -> str:
    """One form for 1, 1.0 and 1,00, and for wide and narrow letters."""
    text = text.translate(HALF_WIDTH)
    match = _WHOLE.fullmatch(text)
    return match[1] if match else text


def _folded(text: str) -> str:
    """Turkish has an i with a dot and one without, and each has a capital of its own."""
    return text.casefold().replace("\u0131", "i").replace("i\u0307", "i")


def _by_word(text: str) -> str:
    return _folded(_by_form(text.removesuffix(".")))


def _by_value(text: str) -> str:
    """One form for what other programs make of a cell: 007 and 7, 1.50 and 1,5, "a." and "a"."""
    text = _by_form(text.removesuffix(".")).casefold()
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
