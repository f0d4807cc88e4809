"""From the options of `dubito fit` that name columns to a training set."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from dubito.data.files import find_column
from dubito.data.targets import Labels, Quantity, infer_task
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.progress import Progress

_TARGET_TYPES: dict[str, type[Labels] | type[Quantity]] = {
    "classification": Labels,
    "regression": Quantity,
}


@dataclass(frozen=True)
class Roles:
    """What each column is for, with the names as the user typed them."""

    target: str
    task: str = "auto"
    group: str | None = None
    weight: str | None = None
    ignored: Sequence[str] = ()
    column_types: Sequence[str] = ()  # each NAME=KIND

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

    def apply(self, frame: pd.DataFrame, progress: Progress) -> tuple[TrainingSet, dict[str, str]]:
        """The training set, and the kinds of column that were asked for."""
        target, kinds = find_column(frame, self.target), self._kinds(frame)
        if target in kinds:
            raise InputError(
                f"{target!r} is the target, so it cannot have another role or a column type. "
                "To say how to read it, use --task."
            )
        task, reason = (self.task, "as asked") if self.task != "auto" else infer_task(frame[target])
        data = TrainingSet.prepare(
            frame.drop(columns=target),
            frame[target],
            target_type=_TARGET_TYPES[task],
            column_types=kinds,
            sample_weight=None if self.weight is None else frame[find_column(frame, self.weight)],
            groups=None if self.group is None else frame[find_column(frame, self.group)],
        )
        overrule = " Use --task to overrule this." if self.task == "auto" else ""
        progress.note(f"Task: {task} of {target!r} ({reason}).{overrule}")
        return data, kinds

    def _kinds(self, frame: pd.DataFrame) -> dict[str, str]:
        """A group goes through to the output and a weight is left out, unless told otherwise."""
        implied = [(self.group, "id"), (self.weight, "ignore")]
        stated = [setting.rpartition("=")[::2] for setting in self.column_types]
        named = [*implied, *stated, *((name, "ignore") for name in self.ignored)]
        return {find_column(frame, name): kind.strip() for name, kind in named if name is not None}
