"""Columns of categories: which spellings mean the same level, and the code of each."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any, Self, final

import numpy as np
import pandas as pd

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.arrays import Array, Bools, Ints
from dubito.data.cells import (
    DOUBTFUL_GAPS,
    GAPS,
    TRUTHS,
    Cells,
    category_gaps,
    is_plain_number,
    may_be_gap,
    plain_form,
    spell,
    value_key,
)
from dubito.data.column import (
    Column,
    RawColumn,
    UnusedColumn,
    is_nearly_unique,
    missing_remark,
    names_individuals,
)
from dubito.data.encoded import UNSEEN
from dubito.data.frames import grouped
from dubito.data.numerals import HALF_WIDTH
from dubito.data.terms import EMPTY, UNKNOWN, Lexicon
from dubito.errors import counted, listed

MAX_LEVELS = 253
_MOST_POOLED = 20_000
_COMMON = 4  # a spelling is a typo of a similar one that is this many times as frequent
_MANY_ROWS = 1_000  # from here on, it pays to factorise Python objects by their address
_PADDINGS = (" {}", "{} ", " {} ")
_RARER_PADDINGS = ("{}\r", "{}\n", "{}\r\n", "\t{}", "{}\t", "  {}", "{}  ", "\xa0{}", "{}\xa0")
_INVISIBLE = ("\ufeff{}", "\u200b{}", "{}\u200b")
_TRUTHS_AND_DIGITS = {**TRUTHS, "1": True, "0": False}
_TURKISH_CASES = (str.maketrans("i", "İ"), str.maketrans("İ", "i"), str.maketrans("İI", "i\u0131"))


@dataclass(frozen=True)
class CategoryColumn(Column):
    """One of several values. The codes are UNSEEN, the levels, "other", "pooled" and "missing".

    Attributes:
        levels: The commonest values, each with a code of its own.
        has_other: Whether the values that are not stored have enough rows to train a shared code.
        variants: The other ways in which training rows wrote a level or a gap. An export needs
            them, since it cannot normalise text.
        folds_i: Whether the Turkish dotted and dotless i match.
        pooled: Rarer values that share one code. They are stored to tell them from new values.
        thin: How many of `pooled`, at its end, have only two rows.
        rare: How many of `pooled`, at its start, also have a sparse term that tells them apart.
            These are read as codes from `cardinality` on, which `split_rare` takes apart.
    """

    levels: tuple[str, ...]
    has_other: bool
    has_missing: bool
    variants: tuple[str, ...] = ()
    folds_i: bool = True
    pooled: tuple[str, ...] = ()
    thin: int = 0
    rare: int = 0

    width = 0

    @property
    def kind(self) -> str:
        """A boolean is a category that takes any spelling of yes and no."""
        return "boolean" if _are_truths(self.levels) else "category"

    @property
    def cardinality(self) -> int:
        """How many codes there are."""
        return 1 + len(self.levels) + self.has_other + bool(self.pooled) + self.has_missing

    @property
    def lexicon(self) -> Lexicon | None:
        return Lexicon(1, 1, np.ones(self.rare), np.ones(self.rare, bool)) if self.rare else None

    @property
    def new_code(self) -> int:
        """The code of a new value, and of one that a single training row had."""
        return 1 + len(self.levels) if self.has_other else UNSEEN

    @property
    def pooled_code(self) -> int:
        """The code of the levels in `pooled` or, where there are none, of a new value."""
        return 1 + len(self.levels) + self.has_other if self.pooled else self.new_code

    @cached_property
    def missing_code(self) -> int:
        """The code of an empty cell."""
        if self.has_missing:
            return self.cardinality - 1
        # pandas.read_csv reads these two levels as missing, and training had no other gaps.
        blanked = [code for code, level in enumerate(self.levels, 1) if level in ("None", "NA")]
        return blanked[0] if len(blanked) == 1 else UNSEEN

    @classmethod
    def fit(cls, raw: RawColumn) -> Self | UnusedColumn:
        name, cells = raw.name, raw.cells
        gaps = category_gaps(cells.spellings)
        values, rows = cells.texts(~gaps), int(cells.counts()[~gaps].sum())
        if not values:
            return UnusedColumn(name, "empty")
        if not raw.is_stated and names_individuals(name, len(values), rows):
            return UnusedColumn(name, f"{len(values):,} different values", "id")
        column = cls._of_cells(name, cells, gaps)
        if not column.levels or (not raw.is_stated and is_nearly_unique(len(values), rows)):
            return UnusedColumn(name, "nearly every row has its own value", "id")
        return column if column.cardinality > 2 else UnusedColumn(name, "constant")

    @classmethod
    def _of_cells(cls, name: str, cells: Cells, gaps: Bools) -> Self:
        """Keeps the common values as levels, and pools the rest. One row's value is not kept."""
        counts = cells.tally(~gaps)
        level_of, rows = merge_spellings(counts), Counter[str]()
        for text, level in level_of.items():
            rows[level] += counts[text]
        shared = [level for level in rows if rows[level] > 1]
        shared.sort(key=lambda level: (-rows[level], level.casefold(), level))
        levels = sorted(shared[:MAX_LEVELS], key=lambda level: (level.casefold(), level))
        pooled = shared[MAX_LEVELS:][:_MOST_POOLED]
        if pooled and rows[pooled[0]] == 2:  # all are thin, so no row would train their code
            pooled = []
        stored, thin = {*levels, *pooled}, sum(rows[level] == 2 for level in pooled)
        others = rows.total() - sum(rows[level] for level in stored) + 2 * thin
        written = zip(map(str, cells.originals), cells.spellings, cells.counts(), strict=False)
        variants = {
            raw for raw, x, n in written if n > 1 and (x not in level_of or level_of[x] in stored)
        }
        told_apart = [*levels, *pooled[: len(pooled) - thin]]
        remark = _describe_levels(told_apart, len(rows) - len(told_apart))
        return cls(
            name,
            remark + missing_remark(gaps[cells.index]),
            tuple(levels),
            has_other=others >= SMALLEST_CLUSTER,
            has_missing=bool(cells.tally(gaps)),
            variants=tuple(sorted(variants - stored)),
            pooled=tuple(pooled),
            thin=thin,
            rare=len(pooled) - thin,
        )

    def for_training(self) -> Self:
        """Without the levels of two rows, which train the code of a new value instead."""
        return replace(self, pooled=self.pooled[: len(self.pooled) - self.thin], thin=0)

    def read(self, series: pd.Series) -> Ints:
        if series.dtype == object and len(series) >= _MANY_ROWS:
            # Readers share one object among equal cells, and an address hashes quicker than text.
            which, shared = pd.factorize(np.frombuffer(series.to_numpy().tobytes(), np.intp))
            if len(shared) < _MANY_ROWS:
                rows = np.empty(len(shared), np.intp)
                rows[which] = np.arange(len(series))
                return self.read(series.take(rows))[which]
        cells = Cells.of(series)
        return np.array([*map(self.code_of, cells.spellings)], dtype=np.int64)[cells.index]

    def read_cell(self, cell: Any) -> int | None:
        is_plain = type(cell) is str or cell is None or is_plain_number(cell)
        return self.code_of(cell) if is_plain else None

    def code(self, text: str) -> int:
        """The code of one cell, as `spell` gives it."""
        if text.lower() in GAPS:
            return self.missing_code
        if (position := self._vocabulary.find(text)) is not None:
            if (rank := position - len(self.levels)) < 0:
                return 1 + position
            return self.cardinality + rank if rank < self.rare else self.pooled_code
        if may_be_gap(text) and (self.has_missing or not self.has_other):
            return self.missing_code
        return self.new_code

    def code_of(self, cell: Any) -> int:
        """The code of one cell as it was given, with a shortcut for the spellings of training."""
        code = self._known_codes.get(cell)
        return self.code(spell(cell)) if code is None else code

    def split_rare(self, codes: Ints) -> tuple[Ints, Ints]:
        """Splits the result of `read` into codes below `cardinality` and the rare levels' terms."""
        is_rare = codes >= self.cardinality
        ids = np.where(is_rare, codes + (UNKNOWN + 1 - self.cardinality), EMPTY)
        return np.where(is_rare, self.pooled_code, codes), ids

    def trace(self, cells: Any, markers: tuple[str, ...]) -> Any:
        """ONNX has no portable way to change case or trim, so the likely spellings are listed."""
        codes = self.spellings(markers)
        codes |= {form.format(x): code for x, code in codes.items() for form in _PADDINGS}
        for word in (*self.levels, *self.pooled, *self.variants, "", *markers):
            spaced = [word.replace(" ", space) for space in ("\xa0", "  ", "\t")]
            padded = [form.format(word) for form in (*_RARER_PADDINGS, *_INVISIBLE)]
            codes |= dict.fromkeys(spaced + padded, codes[word])
        codes = {text: code for text, code in codes.items() if code != self.new_code or not text}
        return cells.mapped(codes, default=self.new_code)

    def spellings(self, markers: tuple[str, ...]) -> dict[str, int]:
        """The code of each usual spelling of a level or a gap: by case, ending and Unicode form."""
        gaps = (*GAPS, *DOUBTFUL_GAPS, "NaN", "NaT")
        known = _forms({*self.levels, *self.pooled, *gaps, *_TRUTHS_AND_DIGITS})
        codes = {text: self.code(spell(text)) for text in sorted({*known, *self.variants})}
        return codes | dict.fromkeys(sorted(_forms(markers)), self.missing_code)

    def probe(self, is_odd: Bools, markers: tuple[str, ...], rng: np.random.Generator) -> Array:
        levels = self.levels + self.pooled[: self.rare][:MAX_LEVELS]
        ordinary = rng.choice(np.array(levels or ("",), object), len(is_odd))
        odd = rng.choice(np.array(["", "?", "never seen", *markers], object), len(is_odd))
        return np.where(is_odd, odd, ordinary)

    def example(self) -> object:
        return next(iter(self.levels), None)

    def notes(self, series: pd.Series, encoded: Array) -> list[str]:
        return case_twin_notes(f"Column {self.name!r}", self.levels)

    @cached_property
    def _known_codes(self) -> dict[str, int]:
        return {text: self.code(spell(text)) for text in (*self.levels, *self.variants)}

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        return Vocabulary(self.levels + self.pooled, folds_i=self.folds_i)


@final
class Vocabulary:
    """Finds a level by exact match, or else by the first looser match that is unique."""

    def __init__(self, levels: Sequence[str], *, folds_i: bool = True) -> None:
        keys: list[Callable[[str], str]] = [str, plain_form, str.casefold, value_key]
        keys += [_word_key] * folds_i
        if _are_truths(levels) or sorted(map(value_key, levels)) == ["0", "1"]:
            keys.append(_truth_key)
        self._lookups: dict[Callable[[str], str], dict[str, list[int]]] = {key: {} for key in keys}
        for (key, positions), (i, level) in product(self._lookups.items(), enumerate(levels)):
            positions.setdefault(key(level), []).append(i)

    def find(self, text: str) -> int | None:
        """The position of the level that this spelling means."""
        for key, positions in self._lookups.items():
            if len(found := positions.get(key(text), [])) == 1:
                return found[0]
        return None


def merge_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Maps each spelling to its level: the commonest of those that `Vocabulary` takes for it."""
    is_boolean = _are_truths(text.removesuffix(".") for text in counts)
    key = _truth_key if is_boolean else _word_key if _case_is_noise(counts) else plain_form
    commonest: dict[str, str] = {}
    levels = {}
    for text in sorted(counts, key=lambda x: (is_boolean and x.endswith("."), -counts[x], x)):
        bare = text.removesuffix(".")
        level = commonest.setdefault(value_key(bare) if bare.isdecimal() else key(bare), text)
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
        for twins in _case_twins(levels)[:1]
    ]


def _case_twins(spellings: Iterable[str]) -> list[list[str]]:
    """The sets of spellings that differ only in letter case."""
    return [sorted(group) for group in grouped(spellings, _folded).values() if len(group) > 1]


def _are_truths(spellings: Iterable[str]) -> bool:
    """Whether these are all words for yes and no, and not letters of a code such as F, N, T."""
    folded = {text.lower() for text in spellings}
    letters = {text for text in folded if len(text) == 1}
    return bool(folded) and folded <= TRUTHS.keys() and (letters <= {*"yn"} or letters <= {*"tf"})


def _case_is_noise(spellings: Iterable[str]) -> bool:
    """True if a word such as Male, bad or no comes in two cases. Aaa, Baa1 and AaBb are codes."""
    for twins in _case_twins({text.removesuffix(".") for text in spellings}):
        letters = [character for character in _folded(twins[0]) if character.isalpha()]
        is_word = len(letters) > 3 or len(set(letters)) == 3 or twins[0].lower() == "no"
        irregular = [x for x in twins if x not in (x.lower(), x.upper(), x.title(), x.capitalize())]
        if is_word and len(irregular) <= 1:
            return True
    return False


def _folded(text: str) -> str:
    """Turkish has an i with a dot and one without, and each has a capital of its own."""
    return text.casefold().replace("\u0131", "i").replace("i\u0307", "i")


def _word_key(text: str) -> str:
    return _folded(plain_form(text.removesuffix(".")))


def _truth_key(text: str) -> str:
    value = value_key(text)
    return str(_TRUTHS_AND_DIGITS.get(value, value))


def loosest_form(character: str) -> str:
    """What is left of a character when case, width and composition do not matter."""
    return unicodedata.normalize("NFD", _folded(character.translate(HALF_WIDTH)))


def usual_spellings(words: Collection[str]) -> list[str]:
    """These words in their usual cases and endings, and with a space on either side."""
    return sorted(padding.format(x) for x in _forms(words) for padding in ("{}", *_PADDINGS))


def _forms(words: Collection[str]) -> set[str]:
    cased = {
        form(word.translate(letters))
        for word in words
        for letters in ({}, *_TURKISH_CASES)
        for form in (str, str.lower, str.upper, str.title, str.capitalize)
    }
    whole = {word.lstrip("0") or "0" for word in words if word.isdecimal()}
    ended = {word + end for word in cased | whole for end in ("", ".", ".0")}
    return ended | {unicodedata.normalize("NFD", word) for word in ended}


def _describe_levels(levels: list[str], pooled: int) -> str:
    count = counted(len(levels), "level")
    if pooled:
        return f"{count}, and {counted(pooled, 'rare value')} pooled"
    return spelled if len(spelled := ", ".join(levels)) <= 40 else count
