"""The values of `--costs`."""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from dubito.errors import InputError

# A label may hold commas and equals signs, so a pair ends only at a number.
_PAIR = re.compile(r"(.+?)=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:,\s*|$)", re.DOTALL)


def read_costs(values: Sequence[str]) -> pd.Series | pd.DataFrame:
    """The cost of mistaking each label, or the table of true by decided labels in one file."""
    if len(values) == 1 and "=" not in values[0] and Path(values[0]).is_file():
        return _read_table(values[0])
    for value in values:
        if not value or _PAIR.sub("", value):
            raise InputError(
                "--costs takes LABEL=COST, as in bad=8,good=1, or one CSV file that exists, "
                f"not {value!r}."
            )
    labels, costs = zip(*(pair for value in values for pair in _PAIR.findall(value)), strict=True)
    return pd.Series(list(map(float, costs)), index=list(labels))


def _read_table(path: str) -> pd.DataFrame:
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False, skipinitialspace=True)
        return table.set_index(table.columns[0]).astype(float)
    except ValueError as error:
        raise InputError(
            f"Cannot read costs from {path}: {error}. Give a CSV file with the decided labels in "
            "its first row, the true labels in its first column, and a number in every other cell."
        ) from error
