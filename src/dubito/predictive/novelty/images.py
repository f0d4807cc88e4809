"""The detector for images, on a scale that harmless changes set."""

from dataclasses import replace

import numpy as np

from dubito.predictive.novelty.detector import Detector
from dubito.predictive.novelty.network_signals import Resemblance, TextureDistance, Uncertainty
from dubito.predictive.novelty.pixel_signals import PixelRarity
from dubito.predictive.novelty.reference import cross_measure, fit_signals
from dubito.predictive.novelty.signal import Evidence

_SHARPNESS = 1.0  # no one signal is sure here, so they pool their evidence more than a table's do
_SAYS: dict[type, float] = {TextureDistance: 1.0, PixelRarity: 0.7}
_BACKSTOP_SAY = 0.5  # the others catch what is far out, but would spend most of the false alarms
_WIDE_GAP, _MOST_TRUST = 4.0, 2.0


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
    by_kind = _SAYS | dict.fromkeys((Uncertainty, Resemblance), _trust(harmless, outliers))
    says = [by_kind.get(type(signal), _BACKSTOP_SAY) for signal in signals]
    return replace(even, unit=even.unit / says, fixed_scale=True, sharpness=_SHARPNESS)


def _trust(harmless: Evidence, outliers: Evidence | None) -> float:
    """The say of the trained signals. It grows if the network is far surer of its own images.

    On so easy a task they are seldom wrong, and a backstop's false alarms would outrank them.
    """
    if outliers is None:
        return 1.0
    ordinary, strange = (np.median(Uncertainty().measure(rows)) for rows in (harmless, outliers))
    return float(np.clip((strange - ordinary) / _WIDE_GAP, 1, _MOST_TRUST))


def _without_the_head(evidence: Evidence) -> Evidence:
    *layers, head = evidence.feature_groups
    return replace(evidence, features=evidence.features[:, :-head], feature_groups=tuple(layers))
