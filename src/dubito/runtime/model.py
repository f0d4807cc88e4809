"""A fitted model: raw rows in, answers out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.architecture import Architecture
from dubito.arrays import Array, Floats, Ints
from dubito.data.encoded import Encoded, EncodedImages
from dubito.data.frames import as_series
from dubito.data.inputs import Schema
from dubito.data.targets import Labels, Target, missing_targets
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.predictive.classification import Classification, choose
from dubito.predictive.costs import Costs, cost_matrix
from dubito.predictive.mixture import Mixture
from dubito.predictive.novelty.causes import novelty_causes
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.policy import Policy
from dubito.predictive.profile import AnswerProfile, Profile
from dubito.predictive.regression import ValueTask
from dubito.predictive.task import Task
from dubito.runtime.assessing import Outcomes, Scored, assess_table
from dubito.runtime.calibrating import HeldOut, Sample, calibrate_on_fresh, calibrate_on_held_out
from dubito.runtime.formula import Formula
from dubito.runtime.frame import as_dataframe
from dubito.runtime.latency import median_ms
from dubito.runtime.network import FrozenNetwork
from dubito.runtime.passes import Pass, joined_records, passes, whole_mixture
from dubito.runtime.reasons import reasons_for
from dubito.runtime.record import FitRecord

__all__ = ["HeldOut", "Model"]

_PROFILED_ANSWERS = 1000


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
    held_out_scores: dict[str, float]
    settings: dict[str, Any] = field(default_factory=dict)  # the estimator's parameters, as JSON
    profile: Profile | None = None  # a file of format 1 has none
    module: bytes | None = None  # the network in PyTorch, pickled; it never goes into a file

    @classmethod
    def assemble(
        cls,
        data: TrainingSet,
        network: FrozenNetwork,
        *,
        architecture: Architecture,
        task: Task[Any],
        held_out: HeldOut,
        record: FitRecord,
        coverage: float,
        false_alarm: float,
        calibrate_spread: bool = True,
        harmless: EncodedImages | None = None,
        outliers: EncodedImages | None = None,
    ) -> Self:
        """Calibrate a trained network on its held-out rows.

        Without `calibrate_spread`, probabilities and spread stay as the network gave them.
        `harmless` are training images after changes that should not make them unfamiliar, and
        `outliers` are such as the network was trained against.
        """
        calibrated = calibrate_on_held_out(
            network,
            task,
            data,
            held_out,
            Policy(coverage=coverage, false_alarm=false_alarm),
            calibrate_spread=calibrate_spread,
            fall_back=record.effort != "paper",
            harmless=harmless,
            outliers=outliers,
            rng=np.random.default_rng(record.seed),
        )
        model = cls(
            schema=data.schema,
            target=data.target,
            architecture=architecture,
            record=record,
            network=calibrated.network,
            task=calibrated.task,
            detector=calibrated.detector,
            coverage=float(coverage),
            false_alarm=float(false_alarm),
            held_out_scores=calibrated.scores,
        )
        answers = model._some_expectations(data.inputs.take(held_out.rows))
        return replace(model, profile=Profile.fit(data, answers))

    def recalibrated(self, X: Any, y: Any) -> Self:
        """The same network, with calibration, coverage and novelty ranks set from fresh rows."""
        inputs, targets = self.with_targets(X, y)
        sample = Sample(inputs, targets, np.ones(len(inputs)))
        rng = np.random.default_rng(self.record.seed)
        fresh = calibrate_on_fresh(
            self.network, self.task, self.detector, sample, self.policy(), rng
        )
        model = replace(
            self, task=fresh.task, detector=fresh.detector, held_out_scores=fresh.scores
        ).with_positive(self.positive)
        if self.profile is None:
            return model
        answers = AnswerProfile.fit(model._some_expectations(inputs))
        return replace(model, profile=replace(self.profile, answers=answers))

    @property
    def positive(self) -> int | None:
        """The number of the class that F1 and AUROC are about, if the fit was told of one."""
        return self.settings.get("positive")

    @property
    def held_out_rows(self) -> int:
        """How many rows stand behind `held_out_scores`."""
        if isinstance(self.task, Classification):
            return len(self.task.held_out.labels)
        return len(self._regression().held_out)

    @property
    def time_column(self) -> str | None:
        """The name of the times by which the fit held out its latest rows."""
        return self.settings.get("time_column")

    def with_positive(self, positive: int | None) -> Self:
        """The model that remembers this class, with its held-out scores about it."""
        if positive is None or not isinstance(self.task, Classification):
            return self
        from dubito import metrics  # SciPy and scikit-learn: not needed to predict

        rows = self.task.held_out
        scores = self.held_out_scores | {
            score.__name__: score(rows.labels, rows.probabilities, positive=positive)
            for score in (metrics.f1, metrics.auroc)
        }
        scores = {name: score for name, score in scores.items() if not np.isnan(score)}
        return replace(
            self, held_out_scores=scores, settings=self.settings | {"positive": positive}
        )

    def predict(self, X: Any, costs: Costs | None = None) -> Array:
        """[row] the likeliest label, the label of least expected cost, or the mean."""
        if costs is None and not isinstance(self.target, Labels):
            return self.task.predictions(self._summary(X))
        policy = self.policy(costs=costs)
        assert isinstance(self.target, Labels)
        return self.target.classes[choose(self.probabilities(X), policy).labels]

    def probabilities(self, X: Any) -> Floats:
        """[row, class] in the order of `target.classes`."""
        if not isinstance(self.task, Classification):
            raise InputError("A regressor has no class probabilities. Ask for an interval.")
        parts = [part for _, part in self._probabilities(self._encode(X))]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def expectations(self, X: Any) -> Floats:
        """[row, class] the probabilities, or [row, 1] the mean."""
        if isinstance(self.target, Labels):
            return self.probabilities(X)
        return self.predict(X)[:, None]

    def mean_and_std(self, X: Any) -> tuple[Floats, Floats]:
        """Each [row], in the target's units."""
        task, summary = self._regression(), self._summary(X)
        return task.predictions(summary), summary.std

    def interval(self, X: Any, coverage: float | None = None) -> Floats:
        """[row, 2] lower and upper ends of the conformal interval."""
        return self._regression().intervals(self._summary(X), self.policy(coverage))

    def quantiles(self, X: Any, levels: Sequence[float]) -> Floats:
        """[row, level] conformal, as the ends of an interval are."""
        task = self._regression()
        if not (checked := self.policy(quantiles=levels).quantiles):
            raise InputError("There are no levels. Give some, such as [0.05, 0.5, 0.95].")
        return task.quantiles(self._summary(X), checked)

    def log_likelihood(self, X: Any, y: Any) -> Floats:
        """[row] natural log of the probability of `y`, or of its density in its own units."""
        inputs, targets = self._encode(X), self.target.encode(y)
        _check_lengths(len(inputs), len(targets))
        return np.concatenate(
            [chunk.mixture.log_likelihood(targets[chunk.rows]) for chunk in self._passes(inputs)]
        )

    def assess(
        self, X: Any, *, reasons: bool = False, probabilities: bool = False, **options: Any
    ) -> pd.DataFrame:
        """The prediction, its uncertainty, its novelty and a decision for each row of `X`.

        `probabilities` appends a column `p_<label>` for each label; a regressor has none.
        """
        policy = self.policy(**options)
        inputs, index = self.schema.read(X)
        answers, summary = self.answers(inputs, policy)
        if reasons:
            strange = inputs.take(np.flatnonzero(answers["decision"] == "unfamiliar"))
            causes = [
                cause
                for chunk in self._passes(strange)
                for cause in novelty_causes(self.detector, chunk.evidence())
            ]
            answers["reason"] = reasons_for(
                X, inputs, answers, causes, self.schema, self.profile, policy
            )
        if probabilities:
            answers |= self.task.probability_columns(summary)
        return as_dataframe(answers, index)

    def answers(self, inputs: Encoded, policy: Policy) -> tuple[dict[str, Array], Any]:
        """The columns of `assess`, and the summary of the mixture behind them."""
        chunks = self._scored(inputs)
        return assess_table(chunks, self.network.domain, self.task, self.detector, policy)

    def acceptance(self, **options: Any) -> str:
        """A sentence: the share of held-out rows that is accepted, or that a limit is unmet."""
        return self.task.acceptance(self.policy(**options)).sentence

    def evaluate(
        self, X: Any, y: Any, *, ood: Any = None, positive_label: object = None, **options: Any
    ) -> dict[str, float]:
        """Scores on the rows that have a target and, given `ood`, against those foreign rows."""
        policy = self.policy(**options)
        if positive_label is None and self.positive is not None and isinstance(self.target, Labels):
            positive_label = self.target.classes[self.positive]
        inputs, targets = self.with_targets(X, y)
        foreign = None if ood is None else self.foreign_outcomes(ood)
        self.detector.check_rows(policy.false_alarm)
        outcomes = self.outcomes(inputs, targets)
        scores = outcomes.scores(policy, positive_label)
        return scores if foreign is None else scores | outcomes.scores_against(foreign, policy)

    def outcomes(self, inputs: Encoded, targets: Array | None = None) -> Outcomes:
        """All that scores need."""
        return Outcomes.of(self._passes(inputs), targets, self.task, self.detector)

    def held_out_outcomes(self, sample: Sample) -> Outcomes:
        """Of training rows, as they are answered without having been learnt."""
        chunks = sample.passes(self.network, self.task)
        return Outcomes.of(chunks, sample.targets, self.task, self.detector)

    def foreign_outcomes(self, X: Any) -> Outcomes:
        """Of rows that the model should call unfamiliar."""
        if not len(inputs := self._encode(X)):
            raise InputError("The foreign set has no rows. Give some, or leave it out.")
        return self.outcomes(inputs)

    def mixture(self, inputs: Encoded, members: Ints | None = None) -> Mixture[Any]:
        """The calibrated mixture, of only `members` [row, repeat] if given. It is held whole."""
        return whole_mixture(passes(self.network, self.task, inputs, members))

    def latency_ms(self) -> float:
        """The time of `assess` on one made-up row that is not flagged, in a slow spell."""
        # These options ask nothing of the held-out rows, so they give no warning.
        return median_ms(partial(self.assess, coverage=0.5, false_alarm=0.0), self.schema)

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
            costs = cost_matrix({} if costs is None else costs, self.target.classes)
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

    def with_targets(self, X: Any, y: Any) -> tuple[Encoded, Array]:
        """The rows that have a target."""
        inputs, answers = self._encode(X), as_series(y)
        known = ~missing_targets(answers, self.target.missing)
        _check_lengths(len(inputs), len(known))
        if not known.any():
            raise InputError("No row has a target. Give rows whose outcome is known.")
        return inputs.take(known), self.target.encode(answers[known])

    def _passes(self, inputs: Encoded) -> Iterator[Pass]:
        return passes(self.network, self.task, inputs)

    def _summary(self, X: Any) -> Any:
        return joined_records([part for _, part in self._summaries(self._encode(X))])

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

    def _some_expectations(self, inputs: Encoded) -> Floats:
        rows = np.random.default_rng(0).permutation(len(inputs))[:_PROFILED_ANSWERS]
        return self.expectations(inputs.take(np.sort(rows)))

    def _regression(self) -> ValueTask[Any, Any]:
        if not isinstance(self.task, ValueTask):
            raise InputError("A classifier has no mean or interval. Ask for probabilities.")
        return self.task


def _levels(quantiles: Any) -> tuple[float, ...]:
    """From one level or several. `Policy` checks them."""
    given = np.ravel(np.asarray(quantiles, dtype=object))
    return tuple(level.item() if isinstance(level, np.generic) else level for level in given)


def _check_lengths(rows: int, targets: int) -> None:
    if rows != targets:
        raise InputError(f"X has {rows} rows and y has {targets}. Give one target for each row.")
