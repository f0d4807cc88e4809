"""What a time limit changes, beyond hurrying each stage.

These estimates follow from the size of the data and not from the clock, so that a resumed fit has
the same stages as the one that broke.
"""

from dataclasses import replace

from dubito.data.encoded import EncodedImages
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.fitting.plan import Plan
from dubito.fitting.runner import Runner

_START_UP_SECONDS = 4.0  # mostly importing PyTorch


def finishing_seconds(data: TrainingSet) -> float:
    """About what freezing and calibration take, and so what a time limit keeps back."""
    rows, inputs = min(len(data), 10_000), data.inputs
    outputs = len(data.target.classes) if isinstance(data.target, Labels) else 2
    for_outputs = 8e-6 * min(rows * outputs, 1_000_000)
    if isinstance(inputs, EncodedImages):
        return 1 + 5e-4 * rows + for_outputs
    return 0.7 + 5e-7 * min(inputs.numbers.size + inputs.codes.size, 10_000_000) + for_outputs


def trimmed(plan: Plan, data: TrainingSet, time_limit: float, runner: Runner) -> Plan:
    """Without trials or a search, if setting them up would use the time that training needs."""
    if time_limit > _START_UP_SECONDS + 4 * finishing_seconds(data):
        return plan
    first = plan.candidates[0]
    if plan.search:
        runner.note("time_limit left no time to search, so the narrowest network was trained.")
        space = replace(plan.search.space, template=first.architecture)
        first = replace(first, architecture=space.narrowest)
    return replace(plan, candidates=(first,), search=None)
