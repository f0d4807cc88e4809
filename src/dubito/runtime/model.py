"""A fitted model: raw rows in, answers out."""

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
from dubito.data.encoded import Encoded, EncodedImages, Schema
from dubito.data.targets import Labels, Target
from dubito.data.training import TrainingSet, check_aligned
from dubito.errors import DubitoWarning, InputError, warn
from dubito.predictive.classification import Classification, choose
from dubito.predictive.conformal import FEWEST_ROWS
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
from dubito.runtime.subgroups import read_with_levels, subgroup_warnings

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
    calibrations: tuple[str, ...] = ()  # the SHA-256 of each batch of fresh rows that counts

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

    def recalibrated(self, sample: Sample, *, keeps_rate: bool = True, add: bool = False) -> Self:
        """The same network, with calibration, coverage and novelty ranks set from fresh rows.

        Unless it `keeps_rate` of false alarms, it takes the default that suits these rows.
        If it is to `add` them, the earlier rows still count, and so the temperature stays.
        """
        digest = data_digest(sample.inputs, sample.targets)
        if self.profile is not None and digest == self.profile.digest.tobytes():
            raise InputError(
                "These are the rows of the fit, on which the model does better than it will on "
                "others. Calibrate on rows that it has never seen."
            )
        if add := add and self.is_calibrated:
            self._check_addition(len(sample.targets), digest.hex())
        network, detector = self.network, self.detector
        rng = np.random.default_rng(self.record.seed)
        sample = sample.take(calibrating.some_rows(sample.inputs, self.task, rng))
        # Drift is judged before the temperature moves, and with it the signals on probabilities.
        has_drifted = self.is_calibrated and have_drifted(
            detector,
            calibrating.signal_inputs(network, self.task, sample.inputs),
            sample.design,
            self.policy(false_alarm=self.false_alarm or DEFAULT_RATES[0]),
            add=add,
        )
        task = self.task
        if not add:
            task = task.recalibrated(*calibrating.outputs_and_targets(network, task, sample, rng))
        elif isinstance(task, ValueTask):
            task.check_bounds(sample.targets)
        fresh = calibrating.signal_inputs(network, task, sample.inputs)
        if has_drifted and not detector.fixed_scale:
            detector = adapted(detector, fresh, sample.design)
        else:
            detector = detector.reranked(measure(detector.signals, fresh), sample.design, add=add)
        rate = self.false_alarm if keeps_rate else detector.default_rate()
        model = replace(self, task=task, detector=detector, false_alarm=rate, is_calibrated=True)
        model, answers = model._with_thresholds(sample, add=add)
        profile = self.profile if add else self.profile and replace(self.profile, answers=answers)
        calibrations = (*(self.calibrations if add else ()), digest.hex())
        model = replace(model, profile=profile, calibrations=calibrations)
        return model.with_positive(self.positive)

    def _check_addition(self, rows: int, digest: str) -> None:
        if digest in self.calibrations:
            raise InputError(
                "The model is already calibrated on these rows, and adding them would count them "
                "twice. Give others."
            )
        if rows < FEWEST_ROWS:
            raise InputError(
                f"At least {FEWEST_ROWS} rows must be added at once, so that the model's summaries "
                f"give none of them away, and these are {rows}. Wait for more."
            )

    def _with_thresholds(
        self, sample: Sample, novelty_scores: Floats | None = None, *, add: bool = False
    ) -> tuple[Self, AnswerProfile]:
        """The model with its thresholds and held-out scores from these rows, and their answers.

        Rows that the detector has learnt need cross-fitted `novelty_scores`.
        """
        policy, outcomes = self.policy(), self.held_out_outcomes(sample)
        self.detector.check_rows(policy.false_alarm)
        task = self.task.with_held_out(
            outcomes.summary, sample.targets, sample.design, policy.coverage, add=add
        )
        if novelty_scores is not None:
            outcomes = replace(
                outcomes, novelty=self.detector.ranks(novelty_scores, outcomes.levels)
            )
        scores = replace(outcomes, task=task).scores(policy, None)
        del scores["unfamiliar"]  # these rows set the threshold, so it says nothing
        if add:
            share = len(sample.targets) / task.held_out_rows
            scores = calibrating.pooled_scores(self.held_out_scores, scores, share)
        if (domain := self.network.domain).familiar is not None:  # as `drift` will see a batch
            outcomes = self.held_out_outcomes(replace(sample, inputs=domain.blanked(sample.inputs)))
        model = replace(self, task=task, held_out_scores=scores)
        model.check_subgroups(policy)
        return model, AnswerProfile.fit(outcomes.expectations)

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
        """Warn of the subgroups that take the safe side: among these `levels`, or among all."""
        if (subgroups := self.counting.subgroups) is not None:
            for sentence in subgroup_warnings(subgroups, self.task, self.detector, policy, levels):
                warn(sentence)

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
        task, policy = self._regression(), self.policy(coverage, false_alarm=0)
        inputs, levels, _ = self._read(X, policy)
        return task.intervals(self._summary(inputs).parameters, policy, levels)

    def quantiles(self, X: Any, levels: Sequence[float]) -> Floats:
        """[row, level] conformal, as the ends of an interval are."""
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
            strange = inputs.take(np.flatnonzero(answers["decision"] == "unfamiliar"))
            causes = [
                cause
                for chunk in self._passes(strange)
                for cause in novelty_causes(self.detector, chunk.signal_inputs())
            ]
            blanked = self.network.domain.blanked(inputs)
            answers["reason"] = reasons_for(
                X, blanked, answers, causes, self.schema, self.profile, policy
            )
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
        ranks = self.detector.ranks(scored.novelty_scores, levels)
        names = self._named(inputs, scored.measures, policy.unfamiliar(ranks))
        novelty = {"novelty_score": scored.novelty_scores, "novelty": ranks}
        novelty["novelty_columns"] = names
        answers = decided(self.task, scored.summary, novelty, policy, levels)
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

    def outcomes(self, inputs: Encoded, targets: Array | None = None) -> Outcomes:
        """All that scores need."""
        return Outcomes.of(self._passes(inputs), targets, self.task, self.detector)

    def held_out_outcomes(self, sample: Sample) -> Outcomes:
        """Of rows as they are answered without having been learnt."""
        chunks, counted = (
            sample.passes(self.network, self.task),
            (sample.weights, sample.design.levels),
        )
        return Outcomes.of(chunks, sample.targets, self.task, self.detector, *counted)

    def foreign_outcomes(self, X: Any) -> Outcomes:
        """Of rows that the model should call unfamiliar."""
        inputs, levels, _ = self._read(X)
        if not len(inputs):
            raise InputError("The foreign set has no rows. Give some, or leave it out.")
        return Outcomes.of(self._passes(inputs), None, self.task, self.detector, levels=levels)

    def mixture(self, inputs: Encoded) -> Mixture[Any]:
        """The calibrated mixture of all the rows at once, which takes rows times components."""
        return self.task.mixture(Components.joined([c.components for c in self._passes(inputs)]))

    def latency_ms(self) -> float:
        """The time of `assess` on one made-up row that is not flagged, in a slow spell."""
        # These options ask little of the held-out rows, but the row's subgroup may be too small.
        model = self if self.is_calibrated else replace(self, is_calibrated=True)
        with warnings.catch_warnings(action="ignore", category=DubitoWarning):
            return median_ms(partial(model.assess, coverage=0.5, false_alarm=0.0), self.full_schema)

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
        if (subgroups := self.counting.subgroups) is None and isinstance(X, Encoded):
            return X, None, None
        inputs, levels, index = read_with_levels(X, self.schema, subgroups, self.full_schema)
        if levels is not None and policy is not None:
            self.check_subgroups(policy, levels)
        return inputs, levels, index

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
