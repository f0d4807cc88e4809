"""What a reviewer asks of a fitted model: is it sound, why this answer, and has the data moved.

A review has no training row. It uses what the model carries of them: a profile, and `Findings`.
"""

from collections.abc import Container
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from dubito.errors import InputError
from dubito.predictive.profile import Profile
from dubito.runtime.model import Model

FALSE_ALARM = 0.02
"""The chance that an ordinary batch raises an alarm of drift in any column."""

_KEY = "findings"  # in the model's settings


@dataclass(frozen=True)
class Findings:
    """What a fit found while its rows were at hand: its scores, a linear baseline's, and leaks.

    Scores that depend on the positive class are kept for each class, under names such as `f1[0]`,
    since a report can choose that class later.
    """

    # The network's held-out scores are kept too, since calibrating again replaces the model's.
    network: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)
    leaks: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, positive: int | None = None) -> Self:
        """Those that the model carries, with F1 and AUROC for the class `positive`."""
        stored = cls(**model.settings.get(_KEY, {}))
        network, baseline = (_for_class(s, positive) for s in (stored.network, stored.baseline))
        return cls(network, baseline, stored.leaks)

    def attached_to(self, model: Model) -> Model:
        """The model, carrying these findings."""
        return replace(model, settings=model.settings | {_KEY: asdict(self)})


def _for_class(scores: dict[str, float], positive: int | None) -> dict[str, float]:
    keys = {name: name for name in scores if "[" not in name}
    if positive is not None:
        keys |= {name: f"{name}[{positive}]" for name in ("f1", "auroc")}
    return {name: scores[key] for name, key in keys.items() if key in scores}


def comparable_baseline(model: Model) -> dict[str, float]:
    """The baseline's scores, or none if the model has since been calibrated on other rows."""
    findings = Findings.of(model, model.positive)
    has_same_rows = findings.network.get("nll") == model.held_out_scores.get("nll")
    return findings.baseline if has_same_rows else {}


def profile_of(model: Model, purpose: str) -> Profile:
    """The model's profile of its training rows, or an error that says what it lacks."""
    if model.profile is None:
        raise InputError(
            f"This model comes from a file of format 1, which lacks the histograms and prototypes "
            f"of the training rows that {purpose} needs. Fit it again."
        )
    return model.profile


def free_name(name: str, reserved: Container[str], names: Container[str]) -> str:
    """One of the user's column `names`, with `input_` before it if a result has that name."""
    if name in reserved:
        while name in reserved or name in names:
            name = f"input_{name}"
    return name
