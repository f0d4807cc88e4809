"""A row's terms as a vector: the sum of a vector for each, weighted by TF-IDF.

With trained vectors this is the bag of words and pairs of fastText (Joulin et al., 2017).
"""

from typing import NamedTuple, final

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dubito.data.terms import EMPTY, TermLayout

_NARROWEST, _WIDEST = 8, 128  # of a trained vector
_MOST_BORROWED, _MOST_DROPPED = 0.5, 0.5  # of a perturbed text's words
_GAIN = 0.2  # Adam moves a rare term's vector as far as a common one's, so its own part is damped


class Shares(NamedTuple):
    """A sparse matrix [row, id], as `embedding_bag` takes it."""

    ids: Tensor  # [entry]
    starts: Tensor  # [row]
    values: Tensor  # [entry]

    def __matmul__(self, vectors: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.ids, vectors, self.starts, mode="sum", per_sample_weights=self.values
        )

    def scaled(self, factors: Tensor) -> "Shares":
        """With each term's share times its factor [id]."""
        return self._replace(values=self.values * factors[self.ids])

    def transposed(self, count: int) -> "Shares":
        """[id, row] for so many ids."""
        rows = torch.repeat_interleave(self.starts.diff(append=torch.tensor([len(self.ids)])))
        ids, order = self.ids.sort(stable=True)
        return Shares(rows[order], torch.searchsorted(ids, torch.arange(count)), self.values[order])


@final
class TermVectors(nn.Module):
    """The fixed components of the texts or, given the network's `outputs`, trained vectors.

    A trained vector is a term's own, plus a map of its fixed one, by which it learns from terms
    like it. Each member has its own, or one fold would learn from the rows of another.
    """

    def __init__(self, layout: TermLayout, outputs: int = 0, members: int = 1) -> None:
        super().__init__()
        self.weights = nn.Buffer(torch.as_tensor(layout.weights), persistent=False)  # [id]
        self.is_own = nn.Buffer(torch.as_tensor(layout.is_own), persistent=False)  # [id]
        self.axes = nn.Buffer(torch.as_tensor(layout.axes), persistent=False)  # [id, component]
        self.owners = nn.Buffer(torch.as_tensor(layout.owners), persistent=False)  # [slot]
        self.bags, self.members, self.is_trained = len(layout.bags), members, bool(outputs)
        ids, self.width = layout.axes.shape
        if self.is_trained:
            components, self.width = self.width, int(np.clip(outputs, _NARROWEST, _WIDEST))
            self.vectors = nn.Parameter(torch.zeros(ids, members * self.width))
            # Not from zero: texts of one size would then give a ReLU no gradient at all.
            self.map = nn.Parameter(torch.eye(components, self.width).repeat(1, members))

    def shares(self, terms: Tensor) -> Shares:
        """TF-IDF, from `terms` [row, slot]."""
        rows, slots = terms.nonzero(as_tuple=True)
        ids, bags = terms[rows, slots].long(), rows * self.bags + self.owners[slots]
        weights = self.weights[ids]
        squares = torch.zeros(len(terms) * self.bags).index_add_(0, bags, weights**2)
        starts = torch.searchsorted(rows.contiguous(), torch.arange(len(terms)))
        return Shares(ids, starts, weights / squares[bags].sqrt())

    def forward(self, terms: Tensor) -> Tensor:
        """[row, slot] -> [row, feature] or, with several members, [member, row, feature]"""
        shares = self.shares(terms)
        if not self.is_trained:
            return shares @ self.axes
        total = _GAIN * (shares.scaled(self.is_own) @ self.vectors)
        if len(self.map):
            total = total + (shares @ self.axes) @ self.map
        return _by_member(total, self.members)

    def frozen(self, draws: int, generator: torch.Generator) -> "_FrozenVectors":
        vectors = _GAIN * self.vectors + self.axes @ self.map if self.is_trained else self.axes
        return _FrozenVectors(self.weights, self.owners, vectors, self.members)


@final
class _FrozenVectors(nn.Module):
    """The same function on every slot, in operators that ONNX has."""

    def __init__(self, weights: Tensor, owners: Tensor, vectors: Tensor, members: int) -> None:
        super().__init__()
        self.members = members
        self.weights = nn.Buffer(weights[:, None])  # [id, 1]
        self.bags = nn.Buffer(functional.one_hot(owners).float())  # [slot, bag]
        self.vectors = nn.Buffer(vectors.contiguous())  # [id, member * feature]

    def forward(self, terms: Tensor) -> Tensor:
        weights = functional.embedding(terms, self.weights).squeeze(2)
        # Any term weighs at least 1. A tiny addend would not do, since the exporter drops it.
        lengths = ((weights * weights) @ self.bags).clamp(1.0, torch.inf).sqrt()
        shares = weights / (lengths @ self.bags.T if lengths.shape[1] > 1 else lengths)
        total = shares.unsqueeze(1) @ functional.embedding(terms, self.vectors)
        return _by_member(total.squeeze(1), self.members)


def _by_member(total: Tensor, members: int) -> Tensor:
    return total if members == 1 else total.reshape(len(total), members, -1).permute(1, 0, 2)


def mixed_terms(
    layout: TermLayout, ours: Tensor, theirs: Tensor, is_swapped: Tensor, generator: torch.Generator
) -> Tensor:
    """[row, slot] terms for perturbed rows. They follow `is_swapped` [row, encoded column].

    A text then borrows some words from another row, and loses some. No word is taken apart.
    """
    terms = torch.where(is_swapped[:, layout.columns], theirs, ours)
    for bag in layout.texts:
        words = terms[:, bag.slots].unflatten(1, (-1, bag.kinds))  # a view: [row, word, kind]
        for most, others in ((_MOST_BORROWED, words.roll(1, 0)), (_MOST_DROPPED, EMPTY)):
            share = most * torch.rand(len(words), 1, 1, generator=generator)
            is_changed = torch.rand(*words.shape[:2], 1, generator=generator) < share
            words.copy_(torch.where(is_changed, others, words))
    return terms


def scrambled(terms: Tensor) -> Tensor:
    """[row, slot] with each slot from another row: known words, and no sense."""
    rows, slots = terms.shape
    others = torch.arange(rows)[:, None] + torch.arange(slots)
    return terms.gather(0, others % rows) if slots else terms
