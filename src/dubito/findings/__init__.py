"""What a fit finds out about its training rows while they are at hand: leaks, and a baseline."""

from dataclasses import asdict, dataclass, field, replace
from typing import Self

from dubito.runtime.model import Model

_KEY = "findings"
_ABOUT_ONE_CLASS = ("f1", "auroc")


@dataclass(frozen=True)
class Findings:
    """Plain numbers that travel in a model's settings. They hold no row."""

    # The network's held-out scores are kept too, since calibrating again replaces the model's.
    network: dict[str, float] = field(default_factory=dict)
    baseline: dict[str, float] = field(default_factory=dict)
    leaks: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model) -> Self:
        """Those that the model carries."""
        return cls(**model.settings.get(_KEY, {}))

    def attached_to(self, model: Model) -> Model:
        """The model, carrying these findings."""
        return replace(model, settings=model.settings | {_KEY: asdict(self)})

    def about(self, positive: int | None) -> Self:
        """With F1 and AUROC for the class `positive`, and without those of the other classes."""
        network, baseline = (_about(scores, positive) for scores in (self.network, self.baseline))
        return replace(self, network=network, baseline=baseline)


def comparable_baseline(model: Model) -> dict[str, float]:
    """Empty once the model's scores are of other rows, because it was calibrated again."""
    findings = Findings.of(model).about(model.positive)
    return (
        findings.baseline if findings.network.get("nll") == model.held_out_scores.get("nll") else {}
    )


def _about(scores: dict[str, float], positive: int | None) -> dict[str, float]:
    keys = {name: name for name in scores if "[" not in name}
    if positive is not None:
        keys |= {name: f"{name}[{positive}]" for name in _ABOUT_ONE_CLASS}
    return {name: scores[key] for name, key in keys.items() if key in scores}
