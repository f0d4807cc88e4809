"""A fitted model: raw rows in, answers out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.architecture import Architecture
from dubito.arrays import Array, Bools, Floats, Ints
from dubito.data.encoded import Encoded, EncodedImages, Schema
from dubito.data.targets import Labels, Target
from dubito.data.training import TrainingSet, check_aligned
from dubito.errors import InputError
from dubito.predictive.classification import Classification, choose
from dubito.predictive.mixture import Components, Mixture
from dubito.predictive.novelty.detector import DEFAULT_RATES, Detector, measure
from dubito.predictive.novelty.fitting import adapted, have_drifted
from dubito.predictive.policy import Costs, Policy, cost_matrix
from dubito.predictive.profile import AnswerProfile, Profile, data_digest
from dubito.predictive.task import Task
from dubito.predictive.value_task import ValueTask
from dubito.runtime import calibrating
from dubito.runtime.archive import FORMAT
from dubito.runtime.assessing import Outcomes, Scored, decided
from dubito.runtime.labelled import Counting, HeldOut, Sample, check_lengths, labelled
from dubito.runtime.latency import median_ms
from dubito.runtime.network import MOST_ROWS, Formula, FrozenNetwork, Pass, passes
from dubito.runtime.reasons import novelty_causes, reasons_for
from dubito.runtime.record import FitRecord

__all__ = ["HeldOut", "Model"]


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
        false_alarm: float | None,
        calibrate_spread: bool = True,
        harmless: EncodedImages | None = None,
        outliers: EncodedImages | None = None,
    ) -> Self:
        """Calibrate a trained network on its held-out rows.

        Without `calibrate_spread`, probabilities and spread stay as the network gave them.
        `harmless` are training images after changes that should not make them unfamiliar, and
        `outliers` are such as the network was trained against.
        """
        rng = np.random.default_rng(record.seed)
        held_out, others = calibrating.sampled_rows(data, held_out, task, rng)
        trained = others if len(others) else held_out.rows
        network, task = calibrating.with_domain(
            network, task, data, trained, rng, fall_back=record.effort != "paper"
        )
        sample = Sample.of(data, held_out).across_folds(network.domain)
        if calibrate_spread:
            task = task.calibrated(*calibrating.outputs_and_targets(network, task, sample, rng))
        task = calibrating.balanced(network, task, data)
        detector, novelty_scores, of_known_bad = calibrating.fit_novelty(
            *(network, task, data, held_out, others, rng),
            false_alarm=false_alarm,
            harmless=harmless,
            outliers=outliers,
        )
        model, answers = cls(
            schema=data.schema,
            target=data.target,
            architecture=architecture,
            record=record,
            network=network,
            task=task,
            detector=detector,
            coverage=float(coverage),
            false_alarm=detector.default_rate() if false_alarm is None else float(false_alarm),
            counting=Counting.of(data),
        )._with_thresholds(sample, novelty_scores)
        scores = model.held_out_scores
        if of_known_bad is not None:
            is_caught = model.policy().unfamiliar(detector.ranks(of_known_bad))
            scores = scores | {"known_bad_caught": float(is_caught.mean())}
        profile = Profile.fit(data, calibrating.some_rows(data.inputs, task, rng), answers)
        return replace(model, held_out_scores=scores, profile=profile)

    def recalibrated(self, sample: Sample, *, keeps_rate: bool = True) -> Self:
        """The same network, with calibration, coverage and novelty ranks set from fresh rows.

        Unless it `keeps_rate` of false alarms, it takes the default that suits these rows.
        """
        digest = data_digest(sample.inputs, sample.targets)
        if self.profile is not None and digest == self.profile.digest.tobytes():
            raise InputError(
                "These are the rows of the fit, on which the model does better than it will on "
                "others. Calibrate on rows that it has never seen."
            )
        network, detector = self.network, self.detector
        rng = np.random.default_rng(self.record.seed)
        sample = sample.take(calibrating.some_rows(sample.inputs, self.task, rng))
        # Drift is judged before the temperature moves, and with it the signals on probabilities.
        has_drifted = self.is_calibrated and have_drifted(
            detector,
            calibrating.signal_inputs(network, self.task, sample.inputs),
            sample.design,
            self.policy(false_alarm=self.false_alarm or DEFAULT_RATES[0]),
        )
        task = self.task.recalibrated(
            *calibrating.outputs_and_targets(network, self.task, sample, rng)
        )
        fresh = calibrating.signal_inputs(network, task, sample.inputs)
        if has_drifted and not detector.fixed_scale:
            detector = adapted(detector, fresh, sample.design)
        else:
            detector = detector.reranked(measure(detector.signals, fresh), sample.design)
        rate = self.false_alarm if keeps_rate else detector.default_rate()
        model = replace(self, task=task, detector=detector, false_alarm=rate, is_calibrated=True)
        model, answers = model._with_thresholds(sample)
        profile = self.profile and replace(self.profile, answers=answers)
        return replace(model, profile=profile).with_positive(self.positive)

    def _with_thresholds(
        self, sample: Sample, novelty_scores: Floats | None = None
    ) -> tuple[Self, AnswerProfile]:
        """The model with its thresholds and held-out scores from these rows, and their answers.

        Rows that the detector has learnt need cross-fitted `novelty_scores`.
        """
        policy, outcomes = self.policy(), self.held_out_outcomes(sample)
        self.detector.check_rows(policy.false_alarm)
        task = self.task.with_held_out(
            outcomes.summary, sample.targets, sample.design, policy.coverage
        )
        if novelty_scores is not None:
            outcomes = replace(outcomes, novelty=self.detector.ranks(novelty_scores))
        scores = replace(outcomes, task=task).scores(policy, None)
        del scores["unfamiliar"]  # these rows set the threshold, so it says nothing
        answers = AnswerProfile.fit(outcomes.expectations)
        return replace(self, task=task, held_out_scores=scores), answers

    def check_calibrated(self) -> None:
        """Refuse what would rest on thresholds from rows that the network may have learnt."""
        if not self.is_calibrated:
            raise InputError(self.why_uncalibrated)

    @property
    def why_uncalibrated(self) -> str:
        """What such a model lacks, and the remedy."""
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
        """Each [row], in the target's units."""
        task, summary = self._regression(), self._summary(X)
        return task.predictions(summary), summary.std

    def interval(self, X: Any, coverage: float | None = None) -> Floats:
        """[row, 2] lower and upper ends of the conformal interval."""
        self.check_calibrated()
        return self._regression().intervals(self._summary(X).parameters, self.policy(coverage))

    def quantiles(self, X: Any, levels: Sequence[float]) -> Floats:
        """[row, level] conformal, as the ends of an interval are."""
        task = self._regression()
        self.check_calibrated()
        if not (checked := self.policy(quantiles=levels).quantiles):
            raise InputError("There are no levels. Give some, such as [0.05, 0.5, 0.95].")
        return task.quantiles(self._summary(X).parameters, checked)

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
        inputs, index = self.schema.read(X)
        answers, summary = self.answers(inputs, policy)
        if reasons:
            strange = inputs.take(np.flatnonzero(answers["decision"] == "unfamiliar"))
            causes = [
                cause
                for chunk in self._passes(strange)
                for cause in novelty_causes(self.detector, chunk.signal_inputs())
            ]
            answers["reason"] = reasons_for(
                X, inputs, answers, causes, self.schema, self.profile, policy
            )
        if probabilities:
            answers |= self.task.probability_columns(summary)
        return pd.DataFrame(answers, index, copy=False)

    def predictions(self, X: Any, policy: Policy) -> pd.DataFrame:
        """The columns of `assess` that promise nothing: the prediction, and any probabilities."""
        inputs, index = self.schema.read(X)
        columns = {"prediction": self.predict(inputs, policy.costs)}
        return pd.DataFrame(columns | self.task.probability_columns(self._summary(inputs)), index)

    def answers(self, inputs: Encoded, policy: Policy) -> tuple[dict[str, Array], Any]:
        """The columns of `assess`, and the summary of the mixture behind them."""
        self.detector.check_rows(policy.false_alarm)
        scored = self._scored(inputs)
        ranks = self.detector.ranks(scored.novelty_scores)
        names = self._named(inputs, scored.measures, policy.unfamiliar(ranks))
        novelty = {"novelty_score": scored.novelty_scores, "novelty": ranks}
        answers = decided(self.task, scored.summary, novelty | {"novelty_columns": names}, policy)
        return self.task.spelled_out(answers), scored.summary

    def _named(self, inputs: Encoded, measures: Floats, is_unfamiliar: Bools) -> Array:
        """[row] a tuple of columns. Only an unfamiliar row of a table names any."""
        names = np.empty(len(inputs), dtype=object)
        names.fill(())
        if inputs.table is not None and len(rows := is_unfamiliar.nonzero()[0]):
            for part in np.array_split(rows, -(-len(rows) // min(inputs.batch_size, MOST_ROWS))):
                table = self.network.domain.timeless(inputs.take(part))
                assert table is not None
                worst = self.detector.worst_columns(table, measures[part]).tolist()
                named = (tuple(name for name in row if name is not None) for row in worst)
                names[part] = np.fromiter(named, dtype=object)
        return names

    def acceptance(self, **options: Any) -> str:
        """A sentence: the share of held-out rows that is accepted, or that a limit is unmet."""
        self.check_calibrated()
        return self.task.acceptance(self.policy(**options)).sentence

    def evaluate(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        ood: Any = None,
        positive_label: object = None,
        **options: Any,
    ) -> dict[str, float]:
        """Scores on the rows that have a target and, given `ood`, against those foreign rows."""
        self.check_calibrated()
        policy = self.policy(**options)
        if positive_label is None and self.positive is not None and isinstance(self.target, Labels):
            positive_label = self.target.classes[self.positive]
        sample, _ = self.labelled(X, y, sample_weight)
        foreign = None if ood is None else self.foreign_outcomes(ood)
        self.detector.check_rows(policy.false_alarm)
        outcomes = self.held_out_outcomes(sample)
        scores = outcomes.scores(policy, positive_label)
        return scores if foreign is None else scores | outcomes.scores_against(foreign, policy)

    def outcomes(self, inputs: Encoded, targets: Array | None = None) -> Outcomes:
        """All that scores need."""
        return Outcomes.of(self._passes(inputs), targets, self.task, self.detector)

    def held_out_outcomes(self, sample: Sample) -> Outcomes:
        """Of rows as they are answered without having been learnt."""
        chunks = sample.passes(self.network, self.task)
        return Outcomes.of(chunks, sample.targets, self.task, self.detector, sample.weights)

    def foreign_outcomes(self, X: Any) -> Outcomes:
        """Of rows that the model should call unfamiliar."""
        if not len(inputs := self._encode(X)):
            raise InputError("The foreign set has no rows. Give some, or leave it out.")
        return self.outcomes(inputs)

    def mixture(self, inputs: Encoded) -> Mixture[Any]:
        """The calibrated mixture of all the rows at once, which takes rows times components."""
        return self.task.mixture(Components.joined([c.components for c in self._passes(inputs)]))

    def latency_ms(self) -> float:
        """The time of `assess` on one made-up row that is not flagged, in a slow spell."""
        # These options ask nothing of the held-out rows, so they give no warning.
        model = self if self.is_calibrated else replace(self, is_calibrated=True)
        return median_ms(partial(model.assess, coverage=0.5, false_alarm=0.0), self.schema)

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

    def labelled(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, whole: bool = False
    ) -> tuple[Sample, Ints]:
        """The rows that have a target and a weight, and their positions."""
        known = self.schema, self.target, self.counting
        return labelled(*known, X, y, sample_weight, groups, whole=whole)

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
    """From one level or several. `Policy` checks them."""
    given = np.ravel(np.asarray(quantiles, dtype=object))
    return tuple(level.item() if isinstance(level, np.generic) else level for level in given)
