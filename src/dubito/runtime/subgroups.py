"""Reading the subgroups of new rows, and naming those that a guarantee cannot reach."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from dubito.arrays import Ints
from dubito.data.encoded import Encoded, Schema
from dubito.data.subgroups import NEW, Subgroups
from dubito.errors import InputError, listed
from dubito.predictive.classification import Classification
from dubito.predictive.conformal import FEWEST_ROWS
from dubito.predictive.novelty.detector import Detector, rows_to_rank
from dubito.predictive.policy import Policy, rows_needed
from dubito.predictive.task import Task

_MOST_NAMED = 20
_REMEDY = "Merge such levels, or calibrate on more rows."


def read_with_levels(
    X: Any, schema: Schema, subgroups: Subgroups | None, widened: Schema | None = None
) -> tuple[Encoded, Ints | None, pd.Index]:
    """The rows, their levels [row, column] and their index. The caller may keep `widened`."""
    if subgroups is None:
        inputs, index = schema.read(X)
        return inputs, None, index
    try:
        rows, index = (widened or subgroups.widened(schema)).read(X)
    except InputError as error:
        schema.read(X)  # a fault in the network's own inputs needs no more words
        raise InputError(
            f"{error} Sets, intervals and decisions depend on the fit's subgroups, "
            f"{listed(subgroups.names)}, even where those are no inputs."
        ) from error
    return *subgroups.split(rows, schema), index


def subgroup_warnings(
    subgroups: Subgroups, task: Task[Any], detector: Detector, policy: Policy, levels: Ints | None
) -> Iterator[str]:
    """Of the `levels` [row, column] that take the safe side or, without rows, of all such."""
    safe_side = "its intervals reach as far as the worst of all held-out errors"
    if isinstance(task, Classification):
        safe_side = "its sets hold every label"
    present = np.arange(len(task.by_level[0].own)) if levels is None else np.unique(levels)
    known, share = present[present != NEW].tolist(), (1 - policy.coverage) / len(task.by_level[:2])

    def named(short: Iterable[int]) -> str:
        return listed([subgroups.level_names[level] for level in short], _MOST_NAMED)

    if short := named(i for i in known if math.isinf(task.by_level[0].own[i].bar(share))):
        yield (
            f"coverage={policy.coverage} needs {max(rows_needed(share), FEWEST_ROWS)} held-out "
            f"rows or groups in a subgroup. With fewer, {safe_side}: {short}. {_REMEDY}"
        )
    rate = policy.false_alarm
    if rate and (short := named(i for i in known if not detector.can_flag(rate, i))):
        yield (
            f"false_alarm={rate} needs {max(rows_to_rank(rate), FEWEST_ROWS)} held-out rows or "
            f"groups in a subgroup. With fewer, only its wildest rows are called unfamiliar: "
            f"{short}. {_REMEDY}"
        )
    if levels is not None and NEW in present:
        names = np.array(subgroups.names)[(levels == NEW).any(axis=0)].tolist()
        yield (
            f"Some rows have a value that the fit did not keep in {listed(names)}, or a gap where "
            f"it had none. Nothing is known of such a subgroup, so {safe_side}."
        )
