"""In plain words, which signal found a row strange."""

import numpy as np

from dubito.arrays import Floats
from dubito.data.images.statistics import REGIONS, statistic_names
from dubito.predictive.novelty.detector import Detector, measure_each
from dubito.predictive.novelty.feature_signals import Direction
from dubito.predictive.novelty.known_bad import KnownBad
from dubito.predictive.novelty.network_signals import (
    Disagreement,
    LayerDistance,
    Resemblance,
    TextureDistance,
    Uncertainty,
)
from dubito.predictive.novelty.pixel_signals import PixelRarity
from dubito.predictive.novelty.signal import Evidence

KNOWN_BAD = "resembles the examples that were given as unfamiliar"

_PLAIN_FAULT = 4.5  # standard deviations; what one can see in the pixels is the more useful cause
_GREY_STATISTICS = len(statistic_names(1))
_CAUSES: dict[type, str] = {
    KnownBad: KNOWN_BAD,
    TextureDistance: "has a texture unlike those of training",
    LayerDistance: "gives features inside the network unlike those of training",
    Direction: "shows the backbone something unlike the training images",
    Resemblance: "resembles the made-up outliers, which belong to no class",
    Uncertainty: "leaves the network far less sure than ordinary ones do",
    Disagreement: "makes the network's draws and depths disagree",
}
_FAULTS = {  # if the statistic is too low, and if it is too high
    "level": ("is much darker", "is much brighter"),
    "contrast": ("has far less contrast", "has far more contrast"),
    "roughness": ("is much smoother", "is much noisier"),
    **{
        region: (f"has far less detail at the {region}", f"has far more detail at the {region}")
        for region in REGIONS
    },
}


def novelty_causes(detector: Detector, evidence: Evidence) -> list[str]:
    """For each row, a phrase to follow "the image". It is empty if a table's cells say it best."""
    if not len(evidence):
        return []
    signals = detector.signals
    loudest = np.argmax([*detector.alarms(measure_each(signals, evidence))], axis=0)
    causes = [_CAUSES.get(type(signals[number]), "") for number in loudest]
    for number, signal in enumerate(signals):
        if isinstance(signal, PixelRarity):
            for row, deviations in enumerate(signal.deviations(evidence)):
                is_plain = abs(deviations).max() > _PLAIN_FAULT
                is_known = isinstance(signals[loudest[row]], KnownBad)
                if loudest[row] == number or (is_plain and not is_known):
                    causes[row] = _fault(deviations)
    return causes


def _fault(deviations: Floats) -> str:
    """From an image's z-scores [statistic]. A dark frame is flat too, and is called dark."""
    names = statistic_names(1 if len(deviations) == _GREY_STATISTICS else 3)
    sizes = abs(deviations)
    far = np.flatnonzero(sizes >= min(sizes.max(), max(_PLAIN_FAULT, sizes.max() / 3)))
    kinds = [*_FAULTS][:3]

    def place(number: int) -> tuple[bool, int, float]:
        kind, is_colour = names[number]
        return is_colour, kinds.index(kind) if kind in kinds else len(kinds), -sizes[number]

    kind, is_colour = names[worst := min(far.tolist(), key=place)]
    if is_colour:
        return "has colours unlike those of training"
    return f"{_FAULTS[kind][bool(deviations[worst] > 0)]} than those of training"
