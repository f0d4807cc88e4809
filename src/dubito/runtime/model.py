"""A fitted model: raw rows in, answers out. `calibrating` makes one."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.architecture import Architecture
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.encoded import Encoded, Schema
from dubito.data.frames import check_aligned
from dubito.data.targets import Labels, Target
from dubito.errors import DubitoWarning, InputError
from dubito.predictive.classification import Classification, choose
from dubito.predictive.mixture import Components, Mixture
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.policy import Costs, Policy, cost_matrix
from dubito.predictive.profile import Profile
from dubito.predictive.task import Task
from dubito.predictive.value_task import ValueTask
from dubito.runtime.archive import FORMAT
from dubito.runtime.assessing import Outcomes, Scored, decided, warn_of_subgroups
from dubito.runtime.labelled import Counting, Sample, check_lengths, labelled
from dubito.runtime.latency import STOPWATCH
from dubito.runtime.network import MOST_ROWS, Formula, FrozenNetwork, Pass, passes
from dubito.runtime.reasons import novelty_causes, reasons_for
from dubito.runtime.record import FitRecord


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model:
    """A deterministic function of each row. It can be pickled, and shared between threads.

    `X` is anything that the schema reads, and `options` are the arguments of `policy`.
    """

    schema: Schema
    target: Target
    architecture: Architecture
    record: FitRecord
    network: FrozenNetwork
    task: Task[Any]
    detector: Detector
    coverage: float
    false_alarm: float
    held_out_scores: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the estimator's parameters, as JSON
    profile: Profile | None = None  # the oldest files have none
    module: bytes | None = None  # the network in PyTorch, pickled; it never goes into a file
    counting: Counting = field(default_factory=Counting)
    is_calibrated: bool = True  # on rows that no part of the network has learnt
    version: int = FORMAT  # of the file that it came from
    calibrations: tuple[str, ...] = ()  # the SHA-256 of each batch of fresh rows that counts

    @cached_property
    def full_schema(self) -> Schema:
        """All that `assess` reads: the inputs, and the columns of subgroups that are no inputs."""
        subgroups = self.counting.subgroups
        return self.schema if subgroups is None else subgroups.widened(self.schema)

    def split(self, rows: Encoded) -> tuple[Encoded, Ints | None]:
        """From rows of `full_schema`, the inputs and any levels [row, column] of subgroups."""
        subgroups = self.counting.subgroups
        return (rows, None) if subgroups is None else subgroups.split(rows, self.schema)

    def check_subgroups(self, policy: Policy, levels: Ints | None = None) -> None:
        """Warn of subgroups too small for the policy: among these `levels`, or among all."""
        if (subgroups := self.counting.subgroups) is not None:
            warn_of_subgroups(subgroups, self.task, self.detector, policy, levels)

    def check_calibrated(self) -> None:
        """Refuse what would rest on thresholds from rows that the network may have learnt."""
        if not self.is_calibrated:
            raise InputError(self.why_uncalibrated)

    @property
    def why_uncalibrated(self) -> str:
        """What a model that is not calibrated lacks, and the remedy."""
        return (
            f"The {self.record.pretrained} came trained, perhaps on the rows of the fit, so the "
            "model predicts but gives no set, interval or decision. Call calibrate (dubito "
            "calibrate) on rows that it has never seen, or give such rows to the fit as "
            "calibration=(X, y) (--calibration DATA). If it has seen no row of the fit, give "
            "calibration='split'."
        )

    @property
    def positive(self) -> int | None:
        """The number of the class that F1 and AUROC are about, if the fit was told of one."""
        return self.settings.get("positive")

    @property
    def held_out_rows(self) -> int:
        """How many rows stand behind `held_out_scores`."""
        return self.task.held_out_rows if self.is_calibrated else 0

    @property
    def time_column(self) -> str | None:
        """The name of the times by which the fit held out its latest rows."""
        return self.settings.get("time_column")

    def with_positive(self, positive: int | None) -> Self:
        """The model that remembers this class, with its held-out scores about it."""
        if positive is None or not isinstance(self.task, Classification):
            return self
        about = self.task.tallies.scores_about(positive) if self.is_calibrated else {}
        undefined = {"f1", "auroc"} - about.keys()
        scores = {k: v for k, v in (self.held_out_scores | about).items() if k not in undefined}
        return replace(
            self, held_out_scores=scores, settings=self.settings | {"positive": positive}
        )

    def predict(self, X: Any, costs: Costs | None = None) -> Array:
        """[row] the likeliest label, the label of least expected cost, or the mean."""
        if costs is None and not isinstance(self.target, Labels):
            return self._regression().predictions(self._summary(X))
        policy = self.policy(costs=costs)
        assert isinstance(self.target, Labels)
        return self.target.classes[choose(self.probabilities(X), policy).labels]

    def probabilities(self, X: Any) -> Floats:
        """[row, class] in the order of `target.classes`."""
        if not isinstance(self.task, Classification):
            raise InputError("A regressor has no class probabilities. Ask for an interval.")
        return self._probabilities(self._encode(X))

    def expectations(self, X: Any) -> Floats:
        """[row, class] the probabilities, or [row, 1] the mean."""
        if isinstance(self.target, Labels):
            return self.probabilities(X)
        return self.predict(X)[:, None]

    def mean_and_std(self, X: Any) -> tuple[Floats, Floats]:
        """The mean and the standard deviation, each [row], in the target's units."""
        task, summary = self._regression(), self._summary(X)
        return task.predictions(summary), summary.std

    def interval(self, X: Any, coverage: float | None = None) -> Floats:
        """[row, 2] lower and upper ends of the conformal interval."""
        self.check_calibrated()
        task, policy = self._regression(), self.policy(coverage, false_alarm=0)
        inputs, levels, _ = self._read(X, policy)
        return task.intervals(self._summary(inputs).parameters, policy, levels)

    def quantiles(self, X: Any, levels: Sequence[float]) -> Floats:
        """[row, level] quantiles that are conformal, as the ends of an interval are."""
        task = self._regression()
        self.check_calibrated()
        if not (checked := self.policy(quantiles=levels).quantiles):
            raise InputError("There are no levels. Give some, such as [0.05, 0.5, 0.95].")
        widest = max(abs(2 * level - 1) for level in checked)  # as a coverage
        inputs, subgroups, _ = self._read(X, self.policy(round(widest, 9) or None, false_alarm=0))
        return task.quantiles(self._summary(inputs).parameters, checked, subgroups=subgroups)

    def log_likelihood(self, X: Any, y: Any) -> Floats:
        """[row] natural log of the probability of `y`, or of its density in its own units."""
        check_aligned(X, y, "y")
        inputs, targets = self._encode(X), self.target.encode(y)
        check_lengths(len(inputs), len(targets))
        return np.concatenate(
            [chunk.mixture.log_likelihood(targets[chunk.rows]) for chunk in self._passes(inputs)]
        )

    def assess(
        self, X: Any, *, reasons: bool = False, probabilities: bool = False, **options: Any
    ) -> pd.DataFrame:
        """The prediction, its uncertainty, its novelty and a decision for each row of `X`.

        `probabilities` appends a column `p_<label>` for each label; a regressor has none.
        """
        self.check_calibrated()
        policy = self.policy(**options)
        inputs, levels, index = self._read(X, policy)
        answers, summary = self.answers(inputs, policy, levels)
        if reasons:
            answers["reason"] = self._reasons(X, inputs, answers, policy)
        if probabilities:
            answers |= self.task.probability_columns(summary)
        return pd.DataFrame(answers, index, copy=False)

    def predictions(self, X: Any, policy: Policy) -> pd.DataFrame:
        """The columns of `assess` that promise nothing: the prediction, and any probabilities."""
        inputs, index = self.schema.read(X)
        columns = {"prediction": self.predict(inputs, policy.costs)}
        return pd.DataFrame(columns | self.task.probability_columns(self._summary(inputs)), index)

    def answers(
        self, inputs: Encoded, policy: Policy, levels: Ints | None = None
    ) -> tuple[dict[str, Array], Any]:
        """The columns of `assess`, and the summary of the mixture behind them."""
        self.detector.check_rows(policy.false_alarm)
        scored = self._scored(inputs)
        ranks = self.detector.ranks(scores := scored.novelty_scores, levels)
        names = self._named(inputs, scored.measures, policy.unfamiliar(ranks))
        novelty = {"novelty_score": scores, "novelty": ranks, "novelty_columns": names}
        answers = decided(self.task, scored.summary, novelty, policy, levels)
        return self.task.spelled_out(answers), scored.summary

    def _named(self, inputs: Encoded, measures: Floats, is_unfamiliar: Bools) -> Array:
        """[row] a tuple of columns. Only an unfamiliar row of a table names any."""
        names = np.empty(len(inputs), dtype=object)
        names.fill(())
        if inputs.table is not None and len(rows := is_unfamiliar.nonzero()[0]):
            chunks = math.ceil(len(rows) / min(inputs.batch_size, MOST_ROWS))
            for part in np.array_split(rows, chunks):
                table = self.network.domain.timeless(inputs.take(part))
                assert table is not None
                worst = self.detector.worst_columns(table, measures[part]).tolist()
                named = (tuple(name for name in row if name is not None) for row in worst)
                names[part] = np.fromiter(named, dtype=object)
        return names

    def _reasons(self, X: Any, inputs: Encoded, answers: dict[str, Array], policy: Policy) -> Array:
        """[row] a sentence for each row that is not accepted."""
        causes = []
        for chunk in self._passes(inputs.take(np.flatnonzero(answers["decision"] == "unfamiliar"))):
            causes += novelty_causes(self.detector, chunk.signal_inputs())
        blanked = self.network.domain.blanked(inputs)
        return reasons_for(X, blanked, answers, causes, self.schema, self.profile, policy)

    def acceptance(self, **options: Any) -> str:
        """A sentence: the share of held-out rows that is accepted, or that a limit is unmet."""
        self.check_calibrated()
        return self.task.acceptance(self.policy(**options)).sentence

    def outcomes(self, inputs: Encoded, levels: Ints | None = None) -> Outcomes:
        """The answers and the novelty of rows that have no targets."""
        return Outcomes.of(self.task, self.detector, self._passes(inputs), levels)

    def held_out_outcomes(self, sample: Sample) -> Outcomes:
        """The outcomes of rows with targets, each answered by members that have not learnt it."""
        chunks, levels = sample.passes(self.network, self.task), sample.design.levels
        return Outcomes.of(self.task, self.detector, chunks, levels, sample.targets, sample.weights)

    def foreign_outcomes(self, X: Any) -> Outcomes:
        """The outcomes of rows that the model should call unfamiliar."""
        inputs, levels, _ = self._read(X)
        if not len(inputs):
            raise InputError("The foreign set has no rows. Give some, or leave it out.")
        return self.outcomes(inputs, levels)

    def mixture(self, inputs: Encoded) -> Mixture[Any]:
        """The calibrated mixture of all the rows at once, which takes rows times components."""
        return self.task.mixture(Components.joined([c.components for c in self._passes(inputs)]))

    def latency_ms(self) -> float:
        """The time of `assess` on one made-up row that is not flagged, in a slow spell."""
        model = self if self.is_calibrated else replace(self, is_calibrated=True)
        row = self.full_schema.example()  # copied for each call, as pandas caches a frame's columns
        # These options ask little of the held-out rows, but the row's subgroup may be too small.
        with warnings.catch_warnings(action="ignore", category=DubitoWarning):
            return STOPWATCH.milliseconds(
                lambda: model.assess(row.copy(), coverage=0.5, false_alarm=0.0)
            )

    def policy(
        self,
        coverage: float | None = None,
        false_alarm: float | None = None,
        per_class: bool = False,
        max_error: float | None = None,
        max_width: float | None = None,
        costs: Costs | None = None,
        refer_cost: float | None = None,
        quantiles: Sequence[float] = (),
    ) -> Policy:
        """These options, with the model's own coverage and false alarms in place of None."""
        if costs is not None or refer_cost is not None:
            if not isinstance(self.target, Labels):
                raise InputError("Costs are for classifiers. For a regressor, use max_width.")
            costs = cost_matrix(
                {} if costs is None else costs, self.target.classes, self.target.grades
            )
        elif isinstance(self.task, Classification):
            costs = self.task.default_costs
        levels = quantiles if isinstance(quantiles, tuple) and not quantiles else _levels(quantiles)
        if levels and isinstance(self.target, Labels):
            raise InputError("Quantiles are for regressors. A classifier gives probabilities.")
        return Policy(
            coverage=self.coverage if coverage is None else coverage,
            false_alarm=self.false_alarm if false_alarm is None else false_alarm,
            per_class=per_class,
            max_error=max_error,
            max_width=max_width,
            costs=costs,
            refer_cost=refer_cost,
            quantiles=levels,
        )

    def _encode(self, X: Any) -> Encoded:
        return X if isinstance(X, Encoded) else self.schema.read(X)[0]

    def _read(self, X: Any, policy: Policy | None = None) -> tuple[Encoded, Ints | None, Any]:
        """The inputs, levels and index. It warns of levels that the `policy` asks too much of."""
        if isinstance(X, Encoded) and self.counting.subgroups is None:
            return X, None, None
        inputs, levels, index = self.counting.read(X, self.schema, self.full_schema)
        if levels is not None and policy is not None:
            self.check_subgroups(policy, levels)
        return inputs, levels, index

    def labelled(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, whole: bool = False
    ) -> tuple[Sample, Ints]:
        """The rows that have a target and a weight, and their positions."""
        return labelled(
            self.schema, self.target, self.counting, X, y, sample_weight, groups, whole=whole
        )

    def _passes(self, inputs: Encoded) -> Iterator[Pass]:
        return passes(self.network, self.task, inputs)

    def _summary(self, X: Any) -> Any:
        return self._summaries(self._encode(X))

    @cached_property
    def _probabilities(self) -> Formula[Floats]:
        return Formula(self.network, self.task, attrgetter("mixture.probabilities"))

    @cached_property
    def _summaries(self) -> Formula[Any]:
        return Formula(self.network, self.task, lambda chunk: chunk.mixture.summary())

    @cached_property
    def _scored(self) -> Formula[Scored]:
        return Formula(self.network, self.task, partial(Scored.of, self.detector))

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone: a session cannot be pickled, and is rebuilt when needed."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    def _regression(self) -> ValueTask:
        if not isinstance(self.task, ValueTask):
            raise InputError("A classifier has no mean or interval. Ask for probabilities.")
        return self.task


def _levels(quantiles: Any) -> tuple[float, ...]:
    """The levels of quantiles as a tuple, from one or several. `Policy` checks them."""
    given = np.ravel(np.asarray(quantiles, dtype=object))
    return tuple(level.item() if isinstance(level, np.generic) else level for level in given)
