"""Whether weights that came trained seem to have learnt the rows that calibrated the model.

Those rows alone cannot prove it. But on its training rows a network makes almost no mistakes, or
far fewer than it expects to, and on new rows that is rare unless the task is easy.
"""

from dubito.arrays import Array
from dubito.findings import Findings
from dubito.predictive.classification import Classification
from dubito.runtime.model import Model

_FEWEST_ROWS = 20
_ALMOST_NONE, _FEW = 0.005, 0.1  # shares of mistakes
_TOO_MODEST = 0.75  # a temperature
_FAR_AHEAD = 0.1  # of the RMSE that is to be expected


def memorisation_warnings(model: Model, targets: Array) -> list[str]:
    """One sentence, or none."""
    part, findings, task = model.record.pretrained, Findings.of(model), model.task
    if part is None or len(model.detector.ordinary) < _FEWEST_ROWS:
        return []
    scores, linear = findings.network, findings.baseline
    # On a backbone's features, a linear model shares in what the backbone has memorised.
    is_witness = part == "network"
    if isinstance(task, Classification):
        name, mistakes = "accuracy", 1 - scores["accuracy"]
        is_modest = is_witness and mistakes <= _FEW and task.temperature < _TOO_MODEST
        is_easy = is_witness and 1 - linear.get(name, 0.0) <= _FEW
        is_suspect = (mistakes <= _ALMOST_NONE or is_modest) and not is_easy
    else:
        name, usual = "rmse", linear.get("rmse", 0.0) if is_witness else targets.std()
        is_suspect = scores[name] < _FAR_AHEAD * usual
    message = (
        f"The held-out rows look memorised ({name} {scores[name]:.3g}). If the {part} was trained "
        "on them, sets and intervals will cover far less than they claim. Call calibrate "
        "(dubito calibrate) on rows that it has not seen."
    )
    return [message] if is_suspect else []
