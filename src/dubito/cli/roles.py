"""From the options of `dubito fit` that name columns to a training set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from dubito.data.cells import Dialect
from dubito.data.images.schema import ImageSize
from dubito.data.inputs import Extractor, Reader, as_raw, types_on_images
from dubito.data.names import listed
from dubito.data.targets import Labels, Quantity, infer_task
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.io.datasets import Dataset
from dubito.io.tables import find_column
from dubito.progress import Progress

_TARGET_TYPES: dict[str, type[Labels] | type[Quantity]] = {
    "classification": Labels,
    "regression": Quantity,
}


@dataclass(frozen=True)
class Roles:
    """What each column is for, with the names as the user typed them."""

    target: str | None  # None where the source itself marks one
    task: str = "auto"
    group: str | None = None
    weight: str | None = None
    ignored: Sequence[str] = ()
    column_types: Sequence[str] = ()  # each NAME=KIND
    time: str | None = None

    def __post_init__(self) -> None:
        if self.task not in ("auto", *_TARGET_TYPES):
            raise InputError(
                f"--task must be classification, regression or auto, not {self.task!r}."
            )
        for setting in self.column_types:
            if "=" not in setting:
                raise InputError(
                    f"--column-types takes NAME=KIND, as in zip=category, not {setting!r}."
                )

    def apply(
        self,
        dataset: Dataset,
        image_size: ImageSize | None,
        progress: Progress,
        extractor: Extractor | None = None,
        reader: Reader = as_raw,
    ) -> tuple[TrainingSet, dict[str, str]]:
        """The training set, and the kinds of column that were asked for."""
        task, given, note = self.assigned(dataset)
        data = TrainingSet.prepare(
            **given,
            target_type=_TARGET_TYPES[task],
            image_size=image_size,
            extractor=extractor,
            reader=reader,
        )
        progress.note(note)
        return data, given["column_types"]

    def assigned(self, dataset: Dataset) -> tuple[str, dict[str, Any], str]:
        """The task, the columns under the names of their arguments, and why it is that task."""
        columns, target = dataset.columns, self._target(dataset)
        X, kinds = self._inputs(dataset, target)
        task, reason = self._task(dataset, target)
        overrule = " Use --task to overrule this." if self.task == "auto" else ""
        given = {
            "X": X,
            "y": columns[target],
            "column_types": kinds,
            "missing": Dialect.of(columns).missing,
            "sample_weight": _column(columns, self.weight),
            "groups": _column(columns, self.group),
            "time": _column(columns, self.time),
        }
        return task, given, f"Task: {task} of {target!r} ({reason}).{overrule}"

    def _target(self, dataset: Dataset) -> str:
        name = dataset.target if self.target is None else self.target
        if name is None:
            choices = listed(list(dataset.columns), 30)
            raise InputError(f"Name the column to predict with --target. Choose from {choices}.")
        return find_column(dataset.columns, name)

    def _task(self, dataset: Dataset, target: str) -> tuple[str, str]:
        if self.task != "auto":
            return self.task, "as asked"
        if target == dataset.target and dataset.has_classes:
            return "classification", f"the images have {dataset.columns[target].nunique():,} labels"
        return infer_task(dataset.columns[target])

    def _inputs(self, dataset: Dataset, target: str) -> tuple[Any, dict[str, str]]:
        """X, and the kinds of its columns."""
        if not isinstance(dataset.X, pd.DataFrame):
            if self.column_types or self.ignored:
                raise types_on_images()
            return dataset.X, {}
        kinds = self._kinds(dataset.X)
        if target in kinds:
            raise InputError(
                f"{target!r} is the target, so it cannot have another role or a column type. "
                "To say how to read it, use --task."
            )
        return dataset.X.drop(columns=target), kinds

    def _kinds(self, frame: pd.DataFrame) -> dict[str, str]:
        """A group goes through to the output and a weight is left out, unless told otherwise."""
        implied = [(self.group, "id"), (self.weight, "ignore")]
        stated = [setting.rpartition("=")[::2] for setting in self.column_types]
        named = [*implied, *stated, *((name, "ignore") for name in self.ignored)]
        return {find_column(frame, name): kind.strip() for name, kind in named if name is not None}


def _column(frame: pd.DataFrame, name: str | None) -> pd.Series | None:
    return None if name is None else frame[find_column(frame, name)]
