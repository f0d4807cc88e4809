"""Columns of free text: the rule that cuts a text into words, and the terms that the model knows.

Each character is replaced by its `folded` form, and the result is split at spaces. ONNX and C can
do just that with a table of characters, so all three read a text alike.
"""

import string
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce
from itertools import chain, count, islice
from typing import Any, Self, final

import numpy as np
import pandas as pd

from dubito.anonymity import SHARED_BY
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.categories import loosest_form, usual_spellings
from dubito.data.cells import GAPS, Cells, is_plain_number, spell
from dubito.data.column import (
    KEY_NAME,
    Column,
    RawColumn,
    Scaling,
    UnusedColumn,
    is_nearly_unique,
    missing_remark,
)
from dubito.data.terms import EMPTY, UNKNOWN, Lexicon

CHARACTERS_PER_WORD = 8
"""A column reads at most so many characters for each of the words that it reads."""

PREFIX, SUFFIX = 4, 3
"""How many letters are in a word's prefix and in its suffix."""

EDGE, FOREIGN = ".", " ? "
"""Special tokens: for the start of a text, and for a letter that no known term has."""

_LENGTHS = (32, 64, 128, 256)  # words; only the shortest also has prefixes and suffixes
_WHOLE_SHARE = 0.99  # of the training texts, that the length should cover
_MOST_TERMS = 20_000  # of each kind
_MOST_BORROWED = 10_000  # words of an encoder's vocabulary
_FEWEST_WORDS = 3  # on average; with fewer, a value is a name or a code
_LONE_SHARE = 0.1  # of the rows; if fewer have a value to themselves, a category serves
_FEWEST_VALUES = 32  # of a text whose values mostly repeat
_JUDGED = 2_000  # values
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")
_LAST_CHARACTER = 0x323AF  # beyond it lie only tags, selectors and private characters
_SURROGATES = range(0xD800, 0xE000)
_ODD_TEXTS = (
    "",
    "N/A",
    "?!",
    "Ça  VA,\ttrès-bien",
    "don\u2019t ﬁx 东京 😀",
    "qzx " * 600,
    "z" * 99,
)


@dataclass(frozen=True)
class TextColumn(Column):
    """Free text as four kinds of term: words, bigrams and, if short, prefixes and suffixes.

    A cell becomes the ids [word, kind] of those terms. Its one number is how many words it has.

    Attributes:
        length: How many of a text's words are read.
        terms: Those of each kind that several rows had, the commonest first.
        rows: [term] how many training rows had the term. A word that only an encoder knew has 0.
        total: How many training rows had any text. In both, a text that a group repeats is one row.
    """

    scaling: Scaling
    length: int
    terms: tuple[tuple[str, ...], ...]
    rows: Ints = field(compare=False, repr=False)
    total: int

    kind = "text"
    width = 1

    @property
    def slots(self) -> int:
        return self.length * len(self.terms)

    @property
    def lexicon(self) -> Lexicon:
        """A term weighs its inverse document frequency."""
        weights = 1 + np.log(self.total / np.maximum(self.rows, SHARED_BY - 1))
        return Lexicon(self.slots, len(self.terms), weights, self.rows > 0)

    @staticmethod
    def recognises(raw: RawColumn) -> bool:
        """Several words to a value, mostly of letters, and too many values for a category."""
        cells = raw.cells
        if raw.owners is not None:  # a note that is repeated in all of a patient's rows counts once
            is_repeat = pd.MultiIndex.from_arrays([raw.owners, cells.index]).duplicated()
            cells = Cells.of(raw.series[~is_repeat])
        counts, texts = cells.counts()[cells.filled], cells.texts(cells.filled)[:_JUDGED]
        is_unique = is_nearly_unique(len(counts), counts.sum())
        is_open = len(counts) > _FEWEST_VALUES and (counts == 1).sum() >= _LONE_SHARE * counts.sum()
        if not (is_unique or is_open) or KEY_NAME.search(raw.name):
            return False
        parts = [part for text in texts for part in text.split() if part.strip(string.punctuation)]
        unspaced = sum(map(_is_unspaced, "".join(part for part in parts if not part.isascii())))
        worded = sum(not any(map(str.isdigit, part)) for part in parts) + unspaced / 2
        return worded >= _FEWEST_WORDS * len(texts)

    @classmethod
    def fit(cls, raw: RawColumn) -> Self | UnusedColumn:
        """A term is kept if several rows have it or, where the user gave groups, several groups."""
        name, cells, owners, letters = raw.name, raw.cells, raw.owners, _Letters()
        strings = [*map(_as_text, cells.originals), ""]
        texts = [_words(text, letters, _LENGTHS[-1]) for text in strings]
        sizes, spans = (np.array([*map(len, each)])[cells.index] for each in (texts, strings))
        if not sizes.any():
            return UnusedColumn(name, "empty")
        needs = np.maximum(sizes, spans / CHARACTERS_PER_WORD)[sizes > 0]
        longest = np.quantile(needs, _WHOLE_SHARE)
        length = next((each for each in _LENGTHS if each >= longest), _LENGTHS[-1])
        kinds = 4 if length == _LENGTHS[0] else 2

        by_owner = defaultdict[int, set[int]](set)  # the distinct texts of each group
        for row in np.flatnonzero(sizes).tolist():
            by_owner[row if owners is None else owners[row]].add(cells.index[row])
        groups = [[texts[text][:length] for text in own] for own in by_owner.values()]
        in_texts = _tallies(([words] for words in chain(*groups)), kinds)
        in_groups = in_texts if owners is None else _tallies(groups, kinds)
        kept = [*map(_commonest, in_texts, in_groups)]
        if not kept[0]:
            what = "rows" if owners is None else "groups"
            return UnusedColumn(name, f"text in which no word is shared by {SHARED_BY} {what}")
        remark = f"{len(kept[0]):,} words known; the first {length} of a text are read"
        return cls(
            name,
            remark + missing_remark(sizes == 0),
            Scaling.fit(sizes[sizes > 0].clip(max=length).astype(np.float64)),
            length,
            tuple(map(tuple, kept)),
            np.array([rows for each in kept for rows in each.values()], np.int32),
            sum(map(len, groups)),
        )

    def with_words(self, words: Iterable[str]) -> Self:
        """With more words: the first of these, from an encoder's vocabulary, that it lacks."""
        own, *others = self.terms
        plain = (x for x in words if self.words(x) == [x] and x not in self.ids[0])
        new = tuple(islice(dict.fromkeys(plain), _MOST_BORROWED))
        rows = np.insert(self.rows, len(own), np.zeros(len(new), np.int32))
        return replace(self, terms=(own + new, *others), rows=rows)

    def phrases(self) -> list[str]:
        """[term] the text of each word and bigram, for an encoder. Other terms are empty."""
        words, pairs, *pieces = self.terms
        inner = ("" if pair.startswith(EDGE) else pair for pair in pairs)
        return [*words, *inner, *("" for _ in chain(*pieces))]

    def is_known(self, *, left_out: bool = False) -> Bools:
        """[word] whether enough training rows had it. With `left_out`, it takes one row more."""
        rows = self.rows[: len(self.terms[0])]
        return rows >= int(rows[_MOST_TERMS - 1 :].max(initial=SHARED_BY)) + left_out

    def words(self, cell: Any) -> list[str]:
        """The words of a cell that the column reads, with no letter replaced by `FOREIGN`."""
        return _words(_as_text(cell), _Letters(), self.length)

    def read(self, series: pd.Series) -> Ints:
        # Cell by cell, since pandas takes two texts for one if they agree up to a NUL.
        ids = np.full((len(series), self.slots), EMPTY, np.int32)
        for row, own in zip(ids, map(self._ids_of, series.tolist()), strict=True):
            row[: len(own)] = own
        return ids

    def read_cell(self, cell: Any) -> Any:
        if not (type(cell) is str or cell is None or is_plain_number(cell)):
            return None
        ids = self._ids_of(cell)
        return ids + [EMPTY] * (self.slots - len(ids))

    def sizes(self, ids: Ints) -> Floats:
        """[row, 1] how many words `ids` [row, slot] have. A text without any is a gap."""
        sizes = (ids[:, :: len(self.terms)] > EMPTY).sum(axis=1, keepdims=True).astype(np.float64)
        return np.where(sizes > 0, sizes, np.nan)

    def trace(self, cells: Any, markers: tuple[str, ...]) -> Any:
        op, is_filled = cells.graph.op, cells.mapped(blanks(markers), default=1) > 0
        line = self._traced_line(cells.kept_if(is_filled))
        line = _joined(op, _literal(f"{EDGE} "), line, _literal(f" {EDGE}"))
        split = cells.graph.ops("StringSplit", 2, line)[0]  # [row, word], as wide as the longest
        before, words = (
            op("Slice", split, [start], [end], [1]) for start, end in ((0, -1), (1, 2**62))
        )
        # Each kind's terms, and how they are padded. A pattern must match even a short word.
        head = _tokens(op, _joined(op, words, _literal(" " * PREFIX)), f"^.{{{PREFIX}}}")
        tail = _tokens(op, _joined(op, _literal(" " * SUFFIX), words), f".{{{SUFFIX}}}$")
        pairs = _joined(op, before, _literal(" "), words)
        kinds = (words, ""), (pairs, ""), (head, f"<{PREFIX}"), (tail, f">{SUFFIX}")
        shape, found = op("Concat", op("Shape", words), [1], axis=0), list[str]()
        for (terms, padding), ids in zip(kinds, self.ids, strict=False):
            codes = {"": EMPTY, EDGE: EMPTY} | {format(x, padding): i for x, i in ids.items()}
            looked_up = _looked_up(op, terms, codes, EMPTY if found else UNKNOWN)
            found.append(op("Reshape", looked_up, shape, allowzero=1))
        padded = op("Pad", op("Concat", *found, axis=2), [0, 0, 0, 0, self.length, 0])
        slots = op("Reshape", op("Slice", padded, [0], [self.length], [1]), [-1, self.slots])
        return cells.of(cells.graph, slots, np.int64, [*cells.shape, self.slots])

    def probe(self, is_odd: Bools, markers: tuple[str, ...], rng: np.random.Generator) -> Array:
        phrases = np.array([*filter(None, self.phrases())], object)
        ordinary = [" ".join(rng.choice(phrases, 5)).title() for _ in is_odd]
        odd = rng.choice(np.array([*_ODD_TEXTS, *markers], object), len(is_odd))
        return np.where(is_odd, odd, np.array(ordinary, object))

    def example(self) -> object:
        return " ".join(self.terms[0][: round(self.scaling.center)])

    def notes(self, series: pd.Series, encoded: Array) -> list[str]:
        longest = self.scaling.apply(np.array(self.length - 0.5))
        if (share := np.mean(encoded > longest)) <= 2 * (1 - _WHOLE_SHARE):
            return []
        return [f"In {share:.0%} of the rows, {self.name!r} is cut after {self.length} words."]

    def characters(self) -> dict[str, str]:
        """What each character is replaced by, unless it is by `FOREIGN`."""
        forms = ((chr(point), self._letters.form(point)) for point in range(_LAST_CHARACTER + 1))
        return {character: form for character, form in forms if form != FOREIGN}

    @cached_property
    def ids(self) -> list[dict[str, int]]:
        """For each kind of term, the id of each term."""
        numbers = count(UNKNOWN + 1)
        return [dict(zip(terms, numbers, strict=False)) for terms in self.terms]

    @cached_property
    def _letters(self) -> "_Letters":
        known = "".join(chain(*self.terms, string.ascii_lowercase, string.digits, " "))
        return _Letters(frozenset(known))

    def _ids_of(self, cell: Any) -> list[int]:
        words, kinds = _words(_as_text(cell), self._letters, self.length), len(self.terms)
        found = [EMPTY] * (kinds * len(words))
        for kind, (ids, terms) in enumerate(zip(self.ids, _terms(words), strict=False)):
            found[kind::kinds] = [ids.get(term, EMPTY if kind else UNKNOWN) for term in terms]
        return found

    def _traced_line(self, cells: Any) -> str:
        """[row] the first characters, each replaced by its form."""
        op, size, forms = cells.graph.op, CHARACTERS_PER_WORD * self.length, self.characters()
        # Cut first, or every row would take the memory of the longest. RE2 counts only to 1,000.
        first = "(?s)^" + f".{{{self.length}}}" * CHARACTERS_PER_WORD
        cut = _tokens(op, _joined(op, cells.name, _literal(" " * size)), first)
        characters = op("Tokenizer", cut, separators=[""], mark=0, mincharnum=1, pad_value="")
        found = _looked_up(op, characters, dict(zip(forms, count(1), strict=False)), 0)
        # ONNX joins only two texts at a time, so neighbours are joined until one is left.
        halvings = size.bit_length() - 1
        found = op("Reshape", found, [-1, *[2] * halvings])
        parts = op("Gather", np.array([FOREIGN, *forms.values()], object), found)
        for axis in range(halvings, 0, -1):
            parts = _joined(op, *cells.graph.ops("Split", 2, parts, axis=axis, num_outputs=2))
        return str(op("Reshape", parts, [-1]))


def folded(character: str) -> str:
    """In lower case and without accents. Punctuation is a space, and an apostrophe nothing.

    A symbol, or a letter of a script that has no spaces, is a word by itself.
    """
    forms = []
    for letter in loosest_form(unicodedata.normalize("NFKD", character)):
        category = unicodedata.category(letter)
        is_mute = category == "Cf" or letter in "'\u2019\u02bc\ufe0e\ufe0f"
        if category == "Cc" or (category[0] in "PZ" and not is_mute):
            forms.append(" ")
        elif not (is_mute or unicodedata.combining(letter)):
            forms.append(f" {letter} " if category[0] == "S" or _is_unspaced(letter) else letter)
    return "".join(forms)


@cache
def blanks(markers: tuple[str, ...] = ()) -> dict[str, int]:
    """The texts that are gaps, though they may have words, each with the code 0."""
    return dict.fromkeys(usual_spellings({*GAPS, "NA", "NaN", *markers}), 0)


@final
class _Letters(dict[int, str]):
    """A table for `str.translate`, which fills as it is used."""

    def __init__(self, alphabet: Collection[str] | None = None) -> None:
        self.alphabet = alphabet

    def __missing__(self, point: int) -> str:
        return self.setdefault(point, self.form(point))

    def form(self, point: int) -> str:
        """One character, `folded`. `FOREIGN` beyond the alphabet, which an export must list."""
        if point > _LAST_CHARACTER or point in _SURROGATES:
            return FOREIGN
        form = folded(chr(point))
        return form if self.alphabet is None or all(x in self.alphabet for x in form) else FOREIGN


def _as_text(cell: Any) -> str:
    text = cell if isinstance(cell, str) else spell(cell)
    return "" if text in blanks() else text


def _words(text: str, letters: _Letters, length: int) -> list[str]:
    return text[: CHARACTERS_PER_WORD * length].translate(letters).split()[:length]


def _terms(words: Sequence[str]) -> tuple[Iterable[str], ...]:
    """For each word: itself, the bigram that it ends, its prefix and its suffix."""
    pairs = map(" ".join, zip([EDGE, *words], words, strict=False))
    return words, pairs, (x[:PREFIX] for x in words), (x[-SUFFIX:] for x in words)


def _tallies(groups: Iterable[Sequence[Sequence[str]]], kinds: int) -> list[Counter[str]]:
    """[kind] how many of the groups [text, word] have each term."""
    tallies = [Counter[str]() for _ in range(kinds)]
    for texts in groups:
        for tally, *terms in zip(tallies, *map(_terms, texts), strict=False):
            tally.update(set(chain(*terms)))
    return tallies


def _commonest(tally: Counter[str], groups: Counter[str]) -> dict[str, int]:
    """The terms that several groups have, each with its count in `tally`, the commonest first.

    Ties are sorted alphabetically, so that the order cannot reveal which terms came in one row. A
    term with just enough groups gets the least count, so `is_known` drops it if one is left out.
    """
    counts = ((term, n) for term, n in groups.items() if n >= SHARED_BY)
    shared = sorted((-(tally[term] if n > SHARED_BY else n), term) for term, n in counts)
    return {term: -rows for rows, term in shared[:_MOST_TERMS] if FOREIGN.strip() not in term}


def _is_unspaced(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith(_UNSPACED)


# Operators on text whose shape is not known until the graph runs. `op` is `Graph.op`.


def _literal(text: str) -> Array:
    return np.array(text, object)


def _joined(op: Any, *parts: Any) -> Any:
    return reduce(partial(op, "StringConcat"), parts)


def _tokens(op: Any, texts: str, pattern: str) -> Any:
    """[..., match]. Standard ONNX cannot take a text apart, except at a given mark."""
    return op("Tokenizer", texts, tokenexp=pattern, mark=0, mincharnum=1, pad_value="")


def _looked_up(op: Any, texts: str, codes: dict[str, int], default: int) -> Any:
    table = {"keys_strings": [*codes], "values_int64s": [*codes.values()]}
    return op("LabelEncoder", texts, **table, default_int64=default)
