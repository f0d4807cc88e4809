"""A row's terms: sparse features, such as its words, or its level of a long category.

A row has a fixed number of slots, each with the id of a term. Together they stand for a TF-IDF
vector, in which the terms of each column have a norm of about 1.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd

from dubito.anonymity import SMALLEST_CLUSTER
from dubito.arrays import Bools, Floats, Ints

EMPTY, UNKNOWN = 0, 1
"""The ids of no term, and of a word that too few training rows had. Those of terms follow."""

_MOST_COMPONENTS, _MOST_OF_ENCODER = 64, 128
_MOST_ROWS = 20_000  # that the decomposition samples


class Encoder(Protocol):
    """A pretrained model that knows what words mean."""

    @property
    def words(self) -> Sequence[str]:
        """Those of its own vocabulary, the commonest first."""

    def __call__(self, texts: Sequence[str]) -> Floats:
        """[text, feature]"""


class Lexicon(NamedTuple):
    """The terms that a column can give."""

    slots: int
    kinds: int  # slots for each word. A category has one
    weights: Floats  # [term]
    is_own: Bools  # [term] whether several training rows had it, so that it may be learnt


class Bag(NamedTuple):
    """The slots and the range of ids that belong to one column."""

    column: int  # among the numbers and then the categories: the text's size, or the category
    slots: slice
    kinds: int
    ids: slice


@dataclass(frozen=True, eq=False)
class TermLayout:
    """What each slot and each id is."""

    bags: tuple[Bag, ...]  # the texts first
    weights: Floats  # [id]
    is_own: Bools  # [id]
    axes: Floats  # [id, component] only for training rows, and only of texts
    is_pretrained: bool = False  # whether an encoder gave the axes

    @classmethod
    def of(cls, lexicons: Mapping[int, Lexicon]) -> Self:
        """From the lexicons by encoded column. An unknown word has the rarest term's weight."""
        bags, slot, first = [], 0, UNKNOWN + 1
        for column, lexicon in lexicons.items():
            slots = slice(slot, slot := slot + lexicon.slots)
            ids = slice(first, first := first + len(lexicon.weights))
            bags.append(Bag(column, slots, lexicon.kinds, ids))
        weights = np.concatenate([lexicon.weights for lexicon in lexicons.values()])
        is_own = np.concatenate([[False, True], *(each.is_own for each in lexicons.values())])
        weights = np.r_[0, weights.max(), weights].astype(np.float32)
        return cls(tuple(bags), weights, is_own, np.zeros((first, 0), np.float32))

    @property
    def texts(self) -> list[Bag]:
        """The bags that are not a category's."""
        return [bag for bag in self.bags if bag.kinds > 1]

    @property
    def owners(self) -> Ints:
        """[slot] the number of its bag."""
        sizes = [bag.slots.stop - bag.slots.start for bag in self.bags]
        return np.repeat(np.arange(len(self.bags)), sizes)

    @property
    def columns(self) -> Ints:
        """[slot] the encoded column that it goes with."""
        return np.array([bag.column for bag in self.bags])[self.owners]

    def numbered(self, ids: Ints) -> Ints:
        """[row, slot] ids that are unique in the table, from each column's own `ids`."""
        shifts = np.array([bag.ids.start - UNKNOWN - 1 for bag in self.bags])[self.owners]
        shifted = np.where(ids > UNKNOWN, ids + shifts, ids) if shifts.any() else ids
        return shifted.astype(np.int32)

    def matrix(self, terms: Ints) -> Any:
        """[row, id] sparse. `nn.terms.TermVectors.shares` is the same in PyTorch."""
        from scipy import sparse  # prediction does without SciPy

        rows, slots = terms.nonzero()
        ids, bags = terms[rows, slots], rows * len(self.bags) + self.owners[slots]
        shares = self.weights[ids] / np.sqrt(np.bincount(bags, self.weights[ids] ** 2))[bags]
        shape = len(terms), len(self.weights)
        return sparse.csr_matrix((shares.astype(np.float32), (rows, ids)), shape)

    def with_axes(self, terms: Ints, phrases: Sequence[str], encoder: Encoder | None) -> Self:
        """With the principal axes of these rows' texts (latent semantic analysis).

        With an encoder, a row is the weighted sum of the encoder's vectors for its terms' `phrases`
        instead. The axes are too few to reveal a row, and the components' total variance is 1.
        """
        from sklearn.utils.extmath import randomized_svd  # prediction does without scikit-learn

        rows = terms[:: 1 + len(terms) // _MOST_ROWS, : self.texts[-1].slots.stop]
        points, most = self.matrix(rows), _MOST_COMPONENTS
        if encoder:
            readable = np.flatnonzero([*map(len, phrases)])
            vectors = encoder([phrases[i] for i in readable.tolist()])
            meanings = np.zeros((len(self.weights), vectors.shape[1]), np.float32)
            meanings[UNKNOWN + 1 + readable] = vectors - vectors.mean(axis=0)
            points, most = points @ meanings, _MOST_OF_ENCODER
            points -= points.mean(axis=0)
        count = max(min(most, len(rows) // SMALLEST_CLUSTER, points.shape[1]), 1)
        axes = randomized_svd(points, count, n_iter=3, random_state=0)[2].T
        axes = axes / (np.sqrt((points @ axes).var(axis=0).sum()) or 1.0)
        axes = meanings @ axes if encoder else axes
        return replace(self, axes=axes.astype(np.float32), is_pretrained=bool(encoder))


def rows_with_each(ids: Ints, count: int, owners: Ints | None = None) -> Ints:
    """[id] how many rows of `ids` [row, slot] have it, for the first `count` ids at least.

    Rows with the same `owners` [row] count as one. All ids must then lie below `count`.
    """
    ordered = np.sort(ids, axis=1)
    found = ordered[is_first := np.diff(ordered, axis=1, prepend=-1) > 0]
    if owners is not None and not pd.Index(owners).is_unique:
        found = pd.unique(count * owners.repeat(is_first.sum(axis=1)) + found) % count
    return np.bincount(found, minlength=count)
