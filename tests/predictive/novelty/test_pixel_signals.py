import numpy as np

from dubito.data.images.statistics import pixel_statistics
from dubito.predictive.novelty.detector import Detector
from dubito.predictive.novelty.pixel_signals import PixelRarity
from dubito.predictive.novelty.signal import Evidence


def test_beside_a_backbone_a_blank_frame_is_flagged_however_few_rows_are_held_out():
    def evidence(pixels):
        zeros = np.zeros(len(pixels))
        return Evidence(zeros[:, None], zeros, zeros, statistics=pixel_statistics(pixels))

    images = np.random.default_rng(0).integers(60, 200, (65, 16, 16, 3), dtype=np.uint8)
    signal = PixelRarity.fit(pixel_statistics(images[:50]), is_quiet=True)
    detector = Detector.ranked_against([signal], signal.measure(evidence(images[50:60])))
    asked = np.concatenate([images[60:], 0 * images[:1]])
    ranks = detector.ranks(detector.scores(signal.measure(evidence(asked))))
    assert (ranks > 0.95).tolist() == [False] * 5 + [True]
