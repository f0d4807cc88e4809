"""The files that a command is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from dubito.atomic import check_writable
from dubito.data.inputs import Schema
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.io.datasets import Dataset, holds_images, read_dataset
from dubito.io.tables import ReadOptions, find_column
from dubito.runtime.labelled import Counting, column_in
from dubito.runtime.model import Model


@dataclass(frozen=True)
class Counted:
    """The columns of weights and of groups, as the user named them. A weight may be 1 for all."""

    weight: str | int | None = None
    group: str | None = None

    def columns(self, dataset: Dataset, counting: Counting) -> dict[str, Any]:
        """`sample_weight` and `groups`, under those names."""

        def column(given: str | int | None, remembered: str | None) -> Any:
            if isinstance(given, str):
                return dataset.columns[find_column(dataset.columns, given)]
            return column_in(dataset.columns, remembered) if given is None else given

        return {
            "sample_weight": column(self.weight, counting.weight_column),
            "groups": column(self.group, counting.group_column),
        }


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | Path | None]) -> None:
    """Refuse, before any work, a path that cannot be written or that another file needs."""
    taken = [Path(path) for path in inputs if path and path != "-"]
    for output in filter(None, outputs):
        if str(output) == "-":
            raise InputError("This output cannot go to standard output ('-'). Give a file name.")
        check_writable(output)
        if any(_same_file(output, other) for other in taken):
            raise InputError(
                f"Writing {output} would overwrite another file of this command. "
                "Choose another path."
            )
        taken.append(output)


def read_with_targets(
    source: str, reading: ReadOptions, model: Model | TrainingSet, target: str | None
) -> tuple[Dataset, pd.Series]:
    """Rows for a fitted model, and their true answers."""
    dataset = read_dataset(source, reading, schema=model.schema)
    name = (dataset.target or model.target.name) if target is None else target
    if name is None:
        raise InputError("The model does not know its target's name. Give it with --target.")
    try:
        targets = dataset.columns[find_column(dataset.columns, name)]
    except InputError as error:
        raise InputError(f"{error} Name the column of true answers with --target.") from error
    return dataset, targets


def read_foreign(source: str, reading: ReadOptions, schema: Schema) -> Any:
    """Rows that need no target. The options for reading may be meant for the other source alone."""
    options = ReadOptions() if holds_images(source) else reading
    return read_dataset(source, options, schema=schema, labelled=False).X


def check_sources(data: str, other: str | None, flag: str) -> None:
    """Refuse a second source that cannot be read, before the first has cost any time."""
    if data == other == "-":
        raise InputError(f"Standard input can be read only once. Give {flag} a file.")
    if other not in (None, "-") and not Path(str(other)).expanduser().exists():
        raise InputError(f"There is no file {other}. Check the path after {flag}.")


def check_contact_sheet(is_asked: bool, report: Path | None) -> None:
    """Refuse a contact sheet that has nowhere to go."""
    if is_asked and report is None:
        raise InputError("--contact-sheet is a part of the report. Add --report FILE.")


def _same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.is_file() and first.samefile(second)  # a terminal can be read and written
    return first.resolve() == second.resolve()
