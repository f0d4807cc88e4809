"""The rows on which a model is judged. No weight that answers for them trained on them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints
from dubito.data.images.collection import Images, find_images
from dubito.data.images.features import FeatureSchema
from dubito.data.images.schema import ImageSchema
from dubito.data.inputs import Schema
from dubito.data.targets import Labels, Target
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.findings import Findings
from dubito.predictive.costs import class_number
from dubito.predictive.policy import Policy
from dubito.report.slices import Slicing, by_period, by_value, times_of
from dubito.runtime.assessing import Outcomes
from dubito.runtime.calibrating import Sample
from dubito.runtime.model import HeldOut, Model


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """Rows with targets, what the model made of them, and the terms on which to judge it."""

    model: Model
    sample: Sample
    outcomes: Outcomes
    policy: Policy
    positive: int | None  # the class that F1 and the plots are about, if the user chose one
    is_new: bool  # else they are the fit's held-out rows
    positions: Ints  # [row] among the rows that the caller gave
    foreign: Outcomes | None = None
    subgroups: tuple[Slicing, ...] = ()
    periods: Slicing | None = None
    images: Images | None = None  # the rows as they were given, for a contact sheet

    @classmethod
    def of_held_out(cls, model: Model, data: TrainingSet, held_out: HeldOut) -> Self:
        """The fit's own held-out rows, each with only the members that did not train on it."""
        model.check_calibrated()
        rows, sample = held_out.rows, Sample.of(data, held_out).across_folds(model.network.domain)
        return cls(
            model=model,
            sample=sample,
            outcomes=model.held_out_outcomes(sample),
            policy=model.policy(),
            positive=model.positive,
            is_new=False,
            positions=data.kept[rows],
            periods=None if data.times is None else by_period(data.times.take(rows)),
        )

    @classmethod
    def of_new_rows(
        cls,
        model: Model,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        policy: Policy | None = None,
        positive_label: object = None,
        ood: Any = None,
        by: Sequence[pd.Series] = (),
        time: pd.Series | None = None,
    ) -> Self:
        """Rows that the caller kept out of the fit, and perhaps foreign rows, `ood`.

        `by` and `time` have a value for each row of `X`.
        """
        model.check_calibrated()
        policy = policy or model.policy()
        positive = positive_class(model.target, positive_label)
        sample, known = model.labelled(X, y, sample_weight, groups)
        foreign = None if ood is None else model.foreign_outcomes(ood)
        subgroups = tuple(by_value(column.iloc[known], model.schema) for column in by)
        periods = None if time is None else by_period(times_of(time.iloc[known], model.schema))
        model.detector.check_rows(policy.false_alarm)
        return cls(
            model=model,
            sample=sample,
            outcomes=model.held_out_outcomes(sample),
            policy=policy,
            positive=model.positive if positive is None else positive,
            is_new=True,
            positions=known,
            foreign=foreign,
            subgroups=subgroups,
            periods=periods,
        )

    def showing(self, X: Any) -> Self:
        """With the images, from the `X` that the caller gave."""
        schema = image_schema(self.model.schema)
        return replace(self, images=find_images(X, schema.column).take(self.positions))

    @property
    def rows(self) -> int:
        """How many there are."""
        return len(self.sample.targets)

    @cached_property
    def weights(self) -> Floats:
        """[row] of mean 1."""
        return self.sample.weights / float(self.sample.weights.mean())

    @property
    def effective_rows(self) -> int:
        """How many independent rows of equal weight they are worth."""
        return self.sample.design.effective_rows

    @cached_property
    def findings(self) -> Findings:
        """What the fit found, with F1 and AUROC about the positive class."""
        return Findings.of(self.model).about(self.positive)

    @cached_property
    def scores(self) -> dict[str, float]:
        """On all the rows."""
        if not self.is_new:  # the detector has seen these rows, and the fit cross-fitted it
            return self.findings.network or self.model.held_out_scores
        scores = self.scores_of(slice(None))
        if self.foreign is None:
            return scores
        return scores | self.outcomes.scores_against(self.foreign, self.policy)

    def scores_of(self, rows: Array | slice) -> dict[str, float]:
        """On the rows at these positions."""
        target, label = self.model.target, None
        if isinstance(target, Labels) and self.positive is not None:
            label = target.classes[self.positive]
        return self.outcomes.take(rows).scores(self.policy, label)

    @cached_property
    def slice_scores(self) -> dict[Slicing, dict[str, dict[str, float]]]:
        """`rows` and the scores, for each part of each subgrouping and of the periods."""
        return {
            slicing: {
                name: {
                    "rows": len(rows),
                    "effective_rows": self.sample.design.take(rows).effective_rows,
                }
                | self.scores_of(rows)
                for name, rows in slicing.parts.items()
            }
            for slicing in filter(None, (*self.subgroups, self.periods))
        }

    @cached_property
    def answers(self) -> dict[str, Array]:
        """The columns of `assess`, with each set as a mask [row, class]."""
        return self.outcomes.answers(self.policy)

    @cached_property
    def drift(self) -> pd.DataFrame | None:
        """Of new rows against training, if there are enough and the model has a profile."""
        from dubito.review.drift import FEWEST_ROWS, drift  # SciPy: `--help` does without it

        if not self.is_new or self.model.profile is None or self.rows < FEWEST_ROWS:
            return None
        return drift(self.model, [self.some(20_000).inputs])

    def some(self, most: int) -> Sample:
        """A random sample of the rows, the same each time."""
        return self.sample.take(np.random.default_rng(0).permutation(self.rows)[:most])


def positive_class(target: Target, label: object) -> int | None:
    """The number of the class `label`, which a command line gives as text."""
    if label is None:
        return None
    if not isinstance(target, Labels):
        raise InputError(f"A regressor has no positive label, such as {label!r}. Omit it.")
    return class_number(label, target.classes, "The positive label")


def image_schema(schema: Schema) -> ImageSchema | FeatureSchema:
    """The same, if it can have a contact sheet."""
    if not isinstance(schema, ImageSchema | FeatureSchema):
        raise InputError("A contact sheet is for a model of images, and this is not one. Omit it.")
    return schema
