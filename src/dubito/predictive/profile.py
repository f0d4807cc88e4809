"""What the training rows were like, as counts and averages. Drift and reasons compare with it."""

import hashlib
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import pandas as pd

from dubito.anonymity import SMALLEST_CLUSTER, shared_mean, winsorised
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.numbers import NumberColumn
from dubito.data.table import TableSchema, cells_of
from dubito.data.terms import rows_with_each
from dubito.data.text import TextColumn
from dubito.data.training import TrainingSet
from dubito.predictive.conformal import FLOAT32_ERROR
from dubito.predictive.geometry import END_SHARE, MOST_AXES

NEW_WORD_BINS = 11
"""For the share of a text's words that are new, to the nearest tenth."""

_COMMON_WORDS = 200
_EDGES = 17
_MOST_PROTOTYPES = 16
_MOST_ANSWERS = 1_000
# Rows with the same inputs count as a group, but in a batch it cannot be as large as in training.
_MOST_EFFECT_OF_COPIES = 10.0


def bin_edges(values: Floats) -> Floats:
    """[edge] from the lowest values to the highest. Each is a mean of neighbouring values."""
    ordered = np.sort(values[~np.isnan(values)])
    if not len(ordered):
        return np.zeros(_EDGES, values.dtype)
    width = min(max(min(SMALLEST_CLUSTER, len(ordered) // 4), 2), len(ordered))
    # Windows that overlapped would give single values away, so few values repeat an edge instead.
    starts = np.linspace(0, len(ordered) - width, min(len(ordered) // width, _EDGES)).astype(int)
    starts = np.pad(starts, (0, _EDGES - len(starts)), mode="edge")
    windows = winsorised(ordered)[np.arange(width)[:, None] + starts]  # [row, edge]
    return np.sort(shared_mean(windows)).astype(values.dtype)


def bin_numbers(values: Floats, edges: Floats) -> Ints:
    """[row] rising with the value. One that equals an edge has its own bin; gaps have the last."""
    bins = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
    return np.where(np.isnan(values), 2 * len(edges) + 1, bins)


def bin_counts(values: Floats, edges: Floats) -> Ints:
    """[bin] rows in each of `bin_numbers`."""
    return np.bincount(bin_numbers(values, edges), minlength=2 * len(edges) + 2)


@dataclass(frozen=True)
class Tally:
    """Counts of the cells of a table. Those of its parts add up."""

    bins: Ints  # [number, bin]
    fractions: Ints  # [number] values that are not whole numbers
    levels: Ints  # [level] all categories end to end
    # [text, cell] the rows in each of `NEW_WORD_BINS`, and then those with each common word
    words: Ints = field(default_factory=lambda: np.zeros((0, 0), np.int64))

    @classmethod
    def of(
        cls, table: EncodedTable, schema: TableSchema, edges: Floats, *, is_training: bool = False
    ) -> Self:
        """The counts of rows as `schema` encodes them, in the bins of `edges` [number, edge]."""
        bins = np.zeros((len(edges), 2 * edges.shape[1] + 2), np.int64)
        fractions = np.zeros(len(edges), np.int64)
        columns = {column.name: column for column in schema.measured}
        for slot, name in enumerate(table.layout.number_sources):
            bins[slot] = bin_counts(table.numbers[:, slot], edges[slot])
            if isinstance(column := columns[name], NumberColumn):
                fractions[slot] = _is_fraction(table.numbers[:, slot], column).sum()
        starts = np.cumsum([0, *table.layout.cardinalities])
        levels = np.bincount((table.codes + starts[:-1]).ravel(), minlength=starts[-1])
        words = [_word_counts(table, *text, is_training) for text in enumerate(schema.texts)]
        tally = cls(bins, fractions, levels)
        return replace(tally, words=np.array(words)) if words else tally

    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True)
class TableProfile:
    """A histogram of each encoded column, and a few prototypes that stand for all the rows."""

    edges: Floats  # [number, edge] the first and the last are the usual range
    tally: Tally
    design_effects: Floats  # [number + category] how far groups inflate the variance of a count
    prototype_numbers: Floats  # [prototype, number]
    prototype_gaps: Bools  # [prototype, number] apart, since a model file holds no NaN
    prototype_codes: Ints  # [prototype, category]

    @classmethod
    def fit(cls, table: EncodedTable, schema: TableSchema, groups: Ints, owners: Ints) -> Self:
        """`owners` [row] are the user's groups, and `groups` join the copies of a row as well."""
        groups, sizes = pd.factorize(groups)[0], np.bincount(owners)
        largest = max(float(sizes @ sizes) / len(table), _MOST_EFFECT_OF_COPIES)
        edges = np.array([bin_edges(values) for values in table.numbers.T], np.float32)
        edges = edges.reshape(-1, _EDGES)
        # A group may differ in its level or its spread far more than in any one bin.
        views = [
            *(
                (bins, bins > _EDGES, abs(bins - _EDGES) > _EDGES // 2)
                for bins in map(bin_numbers, table.numbers.T, edges)
            ),
            *((codes,) for codes in table.codes.T),
        ]
        effects = [max(_design_effect(1 * cells, groups) for cells in view) for view in views]
        # Copies of a row share a group, and must not make up a prototype between them.
        is_copy = pd.MultiIndex.from_arrays([table.patterns(), groups]).duplicated()
        background = prototypes(table.take(~is_copy))
        return cls(
            edges,
            Tally.of(table, schema, edges, is_training=True),
            np.clip(effects, 1, largest),
            np.nan_to_num(background.numbers),
            np.isnan(background.numbers),
            background.codes,
        )

    def background(self, schema: TableSchema) -> EncodedTable:
        """The prototypes as rows. They have no terms."""
        numbers = np.where(self.prototype_gaps, np.float32("nan"), self.prototype_numbers)
        blank = schema.blank().take(np.zeros(len(numbers), np.int64))
        return replace(blank, numbers=numbers, codes=self.prototype_codes)


@dataclass(frozen=True)
class AnswerProfile:
    """A histogram of the model's answers for ordinary rows."""

    edges: Floats
    counts: Ints
    # Whether a row counts for each label by its probability. Counting only the likeliest label
    # would show a drift wherever held-out members and the whole model break a near tie differently.
    is_shared: bool = False

    @classmethod
    def fit(cls, answers: Floats) -> Self:
        """From probabilities [row, class], or means [row, 1]."""
        answers = answers[np.random.default_rng(0).permutation(len(answers))[:_MOST_ANSWERS]]
        classes = answers.shape[1]
        edges = np.arange(float(classes)) if classes > 2 else bin_edges(_one_number(answers))
        empty = cls(edges, np.empty(0, np.int64), is_shared=classes > 2)
        return replace(empty, counts=empty.count(answers).round().astype(np.int64))

    def count(self, answers: Floats) -> Floats:
        """[bin] how many of these `answers` fall in each."""
        if not self.is_shared:
            return bin_counts(_one_number(answers), self.edges).astype(np.float64)
        bins = bin_numbers(self.edges, self.edges)
        return np.bincount(bins, answers.sum(axis=0), len(bins) * 2 + 2).astype(np.float64)


@dataclass(frozen=True)
class Profile:
    """All that a model remembers of its data for a review."""

    digest: Array  # [32] bytes: the SHA-256 of the encoded rows and their targets
    answers: AnswerProfile
    table: TableProfile | None  # None for images

    @classmethod
    def fit(cls, data: TrainingSet, rows: Ints, answers: AnswerProfile) -> Self:
        """From these `rows` of the data. `answers` are for rows that the model has not learnt."""
        table = None
        if columns := data.schema.table:
            cells = cells_of(data.inputs.take(rows), columns)
            table = TableProfile.fit(cells, columns, data.groups[rows], data.owners[rows])
        digest = np.frombuffer(data_digest(data.inputs, data.targets), np.uint8)
        return cls(digest, answers, table)


def data_digest(inputs: Encoded, targets: Array) -> bytes:
    """The SHA-256 of rows as the model reads them, whatever file they came from."""
    digest = hashlib.sha256(targets.astype("<f8").tobytes())
    for start in range(0, len(inputs), inputs.batch_size):
        for values in inputs.take(slice(start, start + inputs.batch_size)).feeds().values():
            digest.update(values.tobytes())
    return digest.digest()


def _one_number(answers: Floats) -> Floats:
    """[row] the mean, the second label's probability, or the likeliest of more labels."""
    values = answers.argmax(axis=1) if answers.shape[1] > 2 else answers[:, -1]
    # To 20 bits, so that a common answer keeps its bin on a machine that rounds differently.
    mantissas, exponents = np.frexp(values.astype(np.float64))
    rounded: Floats = np.ldexp(np.round(mantissas * 2**20), exponents - 20)
    return rounded


def _is_fraction(scaled: Floats, column: NumberColumn) -> Bools:
    """[row] as far as float32 shows. A change of units turns whole numbers into fractions."""
    offsets = scaled.astype(np.float64) * column.scaling.scale
    values = column.scaling.center + offsets
    return np.asarray(np.abs(values - np.round(values)) > FLOAT32_ERROR * np.abs(offsets))


def _word_counts(table: EncodedTable, number: int, column: TextColumn, is_training: bool) -> Ints:
    """A row of `Tally.words`. A training row counts as it would if it had been left out."""
    bag, ids = table.text(number)
    words, known = ids[:, :: bag.kinds], np.flatnonzero(column.is_known(left_out=is_training))
    words = words[words.any(axis=1)]
    shares = 1 - np.isin(words, bag.ids.start + known).sum(axis=1) / np.count_nonzero(words, axis=1)
    bins = np.bincount(np.round(shares * (NEW_WORD_BINS - 1)).astype(int), minlength=NEW_WORD_BINS)
    common = rows_with_each(words, bag.ids.start + _COMMON_WORDS)[bag.ids.start :]
    return np.concatenate([bins, common[:_COMMON_WORDS]])


def _design_effect(cells: Ints, groups: Ints) -> float:
    """The variance of the counts over whole groups, against that over single rows (Rao-Scott)."""
    sizes, counts = np.bincount(groups), np.bincount(cells)
    shares = counts / len(cells)
    if sizes.max() == 1 or shares.max() == 1:
        return 1.0
    in_group = np.unique(groups * len(counts) + cells, return_counts=True)[1]
    # The sum over groups and cells of (count - size * share)^2, expanded.
    spread = in_group @ in_group - 2 * sizes[groups] @ shares[cells]
    spread += (sizes @ sizes) * (shares @ shares)
    return float(spread / (len(cells) * (1 - shares @ shares)))


def prototypes(table: EncodedTable) -> EncodedTable:
    """A few made-up rows that stand for a table, with equal weight: the background of `explain`.

    Plain cluster means would be too alike, and would all have the commonest level of a category. So
    the clusters give only the order. Each column is sorted and cut into as many slices as there are
    clusters, and the cluster with the lowest values takes the mean of the lowest slice. The result
    has the table's means, most of its spread, and roughly its correlations.
    """
    if len(table) < SMALLEST_CLUSTER:
        return table.take(slice(0))
    points = _points(table)
    clusters: list[Ints] = [np.arange(len(table))]
    while len(clusters) < _MOST_PROTOTYPES and min(map(len, clusters)) >= 2 * SMALLEST_CLUSTER:
        clusters = [half for rows in clusters for half in _halves(points, rows)]
    numbers = np.array([_slice_means(values, clusters) for values in table.numbers.T], np.float32)
    codes = np.array([_levels(codes, clusters) for codes in table.codes.T], np.int64)
    shape = -1, len(clusters)  # a table may have no numbers, or no categories
    return EncodedTable(numbers.reshape(shape).T, codes.reshape(shape).T, table.layout)


def _points(table: EncodedTable) -> Floats:
    """[row, axis] standardised numbers, and whether each category has its commonest level."""
    usual = [codes == np.bincount(codes).argmax() for codes in table.codes.T[:MOST_AXES]]
    numbers = np.clip(np.nan_to_num(table.numbers[:, :MOST_AXES]), -3, 3)
    points = np.column_stack([numbers, *usual])
    standardised: Floats = points / np.maximum(points.std(axis=0), 0.1)
    return standardised


def _halves(points: Floats, rows: Ints) -> list[Ints]:
    """`rows` cut at the median of their first principal component."""
    centered = points[rows] - points[rows].mean(axis=0)
    axis = np.linalg.eigh(centered.T @ centered)[1][:, -1]
    return np.array_split(rows[np.argsort(centered @ axis, kind="stable")], 2)


def _slice_means(values: Floats, clusters: list[Ints]) -> Floats:
    """[cluster] with gaps in as large a share as the column has them."""
    is_gap, means = np.isnan(values), np.full(len(clusters), np.nan)
    known = np.sort(values[~is_gap])
    slices = min(round(len(clusters) * len(known) / len(values)), len(known) // SMALLEST_CLUSTER)
    if not slices:
        return means
    filled = np.argsort([is_gap[rows].mean() for rows in clusters], kind="stable")[:slices]
    centers = [np.nan_to_num(values[clusters[cluster]]).mean() for cluster in filled]
    wild = int(END_SHARE * len(known))
    known = winsorised(np.clip(known, known[wild], known[-1 - wild]))
    rising = [shared_mean(part) for part in np.array_split(known, slices)]
    means[filled[np.argsort(centers, kind="stable")]] = rising
    return means


def _levels(codes: Ints, clusters: list[Ints]) -> Ints:
    """[cluster] levels in their shares, each given to the clusters where it is commonest."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only a fit needs it

    counts = np.bincount(codes)
    by_frequency = np.argsort(-counts, kind="stable")
    middles = (np.arange(len(clusters)) + 0.5) * len(codes) / len(clusters)
    places = by_frequency[np.searchsorted(np.cumsum(counts[by_frequency]), middles)]
    overlap = [np.bincount(codes[rows], minlength=len(counts))[places] for rows in clusters]
    levels: Ints = places[linear_sum_assignment(overlap, maximize=True)[1]]
    return levels
