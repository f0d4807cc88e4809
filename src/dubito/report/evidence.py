"""The rows on which a report judges a model. No weight that answers for them trained on them."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from dubito.arrays import Floats
from dubito.data.encoded import Encoded
from dubito.data.frames import as_series
from dubito.data.names import listed
from dubito.data.targets import Labels, Target, missing_targets
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.predictive.novelty.detector import measure
from dubito.predictive.policy import Policy
from dubito.runtime.calibrating import Sample
from dubito.runtime.model import HeldOut, Model
from dubito.runtime.passes import joined_records, passes

_MOST_ROWS = 20_000  # more would not change a plot


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Rows with targets, and the terms on which to judge them."""

    sample: Sample  # in random order
    rows: int  # before sampling
    policy: Policy
    positive: int | None  # the class that F1 and the reliability plot are about
    new_scores: dict[str, float] | None = None  # None if the rows are the fit's held-out ones
    foreign: Encoded | None = None

    @classmethod
    def of_held_out(
        cls, model: Model, data: TrainingSet, held_out: HeldOut, *, positive_label: object = None
    ) -> Self:
        """The fit's own held-out rows, each with only the members that did not train on it."""
        rows = held_out.rows
        sample = Sample(
            data.inputs.take(rows), data.targets[rows], data.weights[rows], held_out.members
        )
        return cls(
            sample=_shuffled(sample),
            rows=len(rows),
            policy=Policy(coverage=model.coverage, false_alarm=model.false_alarm),
            positive=positive_class(model.target, positive_label),
        )

    @classmethod
    def of_new_rows(
        cls,
        model: Model,
        X: Any,
        y: Any,
        *,
        policy: Policy | None = None,
        positive_label: object = None,
        ood: Any = None,
    ) -> Self:
        """Rows that the caller kept out of the fit, and perhaps foreign rows, `ood`."""
        policy = policy or Policy(coverage=model.coverage, false_alarm=model.false_alarm)
        inputs = model.schema.read(X)[0]
        foreign = None if ood is None else model.schema.read(ood)[0]
        scores = model.evaluate(
            inputs, y, ood=foreign, positive_label=positive_label, **asdict(policy)
        )
        known = ~missing_targets(y, model.target.missing)
        targets = model.target.encode(as_series(y)[known])
        return cls(
            sample=_shuffled(Sample(inputs.take(known), targets, np.ones(len(targets)))),
            rows=len(targets),
            policy=policy,
            positive=positive_class(model.target, positive_label),
            new_scores=scores,
            foreign=foreign,
        )


def positive_class(target: Target, label: object) -> int | None:
    """The number of the class `label`, which a command line gives as text."""
    if label is None:
        return None
    if not isinstance(target, Labels):
        raise InputError(f"A regressor has no positive label, such as {label!r}. Omit it.")
    classes = target.classes.tolist()
    for number, known in enumerate(classes):
        if label == known or str(label) == str(known):
            return number
    raise InputError(f"The positive label {label!r} is not a class. Choose from {listed(classes)}.")


def summarise(model: Model, sample: Sample) -> Any:
    """The summary of the sample's mixture, made in bounded memory."""
    chunks = passes(model.network, model.task, sample.inputs, sample.members)
    return joined_records([chunk.mixture.summary() for chunk in chunks])


def novelty_scores(model: Model, inputs: Encoded) -> Floats:
    """[row] of the first rows, as `assess` gives them."""
    chunks = passes(model.network, model.task, inputs.take(slice(_MOST_ROWS)))
    measures = [measure(model.detector.signals, chunk.evidence()) for chunk in chunks]
    return model.detector.scores(np.vstack(measures))


def _shuffled(sample: Sample) -> Sample:
    return sample.take(np.random.default_rng(0).permutation(len(sample.inputs))[:_MOST_ROWS])
