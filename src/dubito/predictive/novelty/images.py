"""The detector for images, on a scale that harmless changes set."""

from dataclasses import replace

import numpy as np

from dubito.predictive.novelty.detector import Detector
from dubito.predictive.novelty.network_signals import Resemblance, TextureDistance, Uncertainty
from dubito.predictive.novelty.pixel_signals import PixelRarity
from dubito.predictive.novelty.reference import cross_measure, fit_signals
from dubito.predictive.novelty.signal import Evidence

_SHARPNESS = 1.0  # no one signal is sure here, so they pool their evidence more than a table's do
# How much surer the network is of its own images than of outliers: not at all, as on a hard task,
# and as on an easy one. Each signal has a say at each.
_GAPS = (0.0, 1.5, 4.0, 8.0)
_SAYS: dict[type, tuple[float, ...]] = {
    Uncertainty: (1.0, 1.5, 1.5, 1.0),
    Resemblance: (1.0, 0.5, 0.5, 1.25),
    TextureDistance: (1.0, 0.5, 0.5, 0.5),
    PixelRarity: (0.7, 1.0, 1.0, 0.35),
}
_BACKSTOP_SAY = (0.5,) * 4  # a distance catches what is far out, but would spend the false alarms


def tolerant_detector(
    harmless: Evidence, outliers: Evidence | None, rng: np.random.Generator
) -> Detector:
    """A signal that `harmless` rows alarm counts for less. It is still to be `reranked`.

    `outliers` are such as the network was trained to know nothing about.
    """
    # That training draws foreign images to the centre of the head's features, where its draws
    # agree. So the last distance and the disagreement would point the wrong way.
    reference = harmless if outliers is None else _without_the_head(harmless)
    signals = fit_signals(reference, rng, disagreement=outliers is None)
    rows = np.arange(len(reference))
    measures = cross_measure(reference, rows, rng, disagreement=outliers is None)
    if outliers is not None:
        signals.append(Resemblance.fit(harmless, outliers))
        measures = np.hstack([measures, signals[-1].measure(harmless)])
    even = Detector.ranked_against(signals, measures)
    gap = 0.0 if outliers is None else _gap(harmless, outliers)
    says = [np.interp(gap, _GAPS, _SAYS.get(type(signal), _BACKSTOP_SAY)) for signal in signals]
    return replace(even, unit=even.unit / says, fixed_scale=True, sharpness=_SHARPNESS)


def _gap(harmless: Evidence, outliers: Evidence) -> float:
    """The log of how much surer the network is of its own images than of outliers.

    Where that is wide it is seldom wrong, and a backstop's false alarms would outrank its own.
    """
    ordinary, strange = (np.median(Uncertainty().measure(rows)) for rows in (harmless, outliers))
    return float(strange - ordinary)


def _without_the_head(evidence: Evidence) -> Evidence:
    *layers, head = evidence.feature_groups
    return replace(evidence, features=evidence.features[:, :-head], feature_groups=tuple(layers))
