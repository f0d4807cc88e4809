"""Table 4 of Wang et al., and the talk's experiments, on CIFAR-10."""

from functools import partial

from dubito_bench import image_suites as shared
from dubito_bench.image_suites import DEPTH_SEARCH, ModelSpec, wang_row
from dubito_bench.results import Results
from dubito_bench.suite import Claim, Verdict, above_zero, listed

_SHORT_EPOCHS = 3  # for the seven methods, since the default ensemble alone takes seven hours

_SHORT = {"effort": "standard", "config": {"epochs": _SHORT_EPOCHS}}
_REDUCED = {
    "auto-standard": ModelSpec({"method": "auto", "effort": "standard"}, 35),
    "auto": ModelSpec({"method": "auto", **_SHORT}, 10),
    "nas": ModelSpec({"method": "nas", **_SHORT}, 22),
    "dun": ModelSpec({"method": "dun", **_SHORT}, 3),
    "ensemble": ModelSpec({"method": "ensemble", **_SHORT}, 75),
    "dropout": ModelSpec({"method": "dropout", **_SHORT}, 13),
    "bayes": ModelSpec({"method": "bayes", **_SHORT}, 18),
    "plain": ModelSpec({"method": "plain", **_SHORT}, 5),
    DEPTH_SEARCH: ModelSpec(
        {
            "method": "dun",
            "effort": "standard",
            "config": {"epochs": _SHORT_EPOCHS, "max_depth": 8, "depth_prior": "decaying"},
        },
        4,
    ),
}

_PAPER = shared.published_models(
    augment=("rotate", "shift", "flip"),
    minutes={"auto": 3_700, "nas": 12_000, "dun": 90, "ensemble": 9_000, "dropout": 1_000}
    | {"bayes": 2_000, "plain": 900, "dun-resnet50": 13_000, DEPTH_SEARCH: 1_100},
)

_PUBLISHED = {
    "accuracy": wang_row(0.9184, 0.9187, 0.8708, 0.9176, 0.9143) | {"dun-resnet50": 0.944},
    "certainty": wang_row(0.9922, 0.9921, 0.9671, 0.9921, 0.9843),
    "nll": wang_row(0.7544, 0.6541, 1.2205, 0.7304, 0.7422) | {"dun-resnet50": 0.240},
    "level_1_accuracy": wang_row(0.1098, 0.1116, 0.0977, 0.1124, 0.1011),
    "level_1_nll": wang_row(15.8335, 14.7672, 18.8109, 14.0338, 14.7175),
    "level_1_delta_certainty": wang_row(0.1092, 0.1150, 0.0595, 0.1434, 0.1944),
    "level_3_accuracy": wang_row(0.0999, 0.1005, 0.0987, 0.1009, 0.1121),
    "level_3_nll": wang_row(15.9620, 13.6133, 18.2715, 11.9185, 12.4533),
    "level_3_delta_certainty": wang_row(0.1024, 0.1428, 0.0581, 0.1573, 0.1979),
    "foreign_delta_certainty": wang_row(0.0453, 0.0484, 0.0295, 0.0444, 0.1883),
    "batch_ms": wang_row(11.0, 188.2, 102.1, 104.0, 35.0),
}

_NOTES = f"""
The reduced schedule trains on the first 20,000 images, where the paper had 50,000, and tests on the
first 5,000 of SVHN. Only `auto-standard` has the default schedule.
**The seven methods train for {_SHORT_EPOCHS} epochs**, where the paper had 100, which
favours those that learn fast.

The paper names only rotation as its augmentation; our published schedule adds shifts and mirroring.
The `mnist` suite says which test shifts resemble an augmentation.

The template and schedule of `auto` and the novelty score were settled with figures on these test
sets in view, those of SVHN too, which may flatter them a little. The score's signals and weights
were chosen on MNIST, on crops of sample photographs, on tinted digits and clothes, and on drawn
letters and polygons. The letters and digits resemble SVHN more than the crops do.
"""


_EXPERIMENT = shared.ImageExperiment(
    dataset="cifar10",
    models={"reduced": _REDUCED, "paper": _PAPER},
    batch=32,
    published=_PUBLISHED,
    notes=_NOTES,
    default="auto-standard",
)


def _as_accurate_as_the_ensemble(results: Results) -> Verdict:
    accuracy = shared.scores_of(results, "accuracy", ("nas", "ensemble"))
    return above_zero(accuracy["nas"] - accuracy["ensemble"] + 0.01, listed(accuracy))


_SHIFTED = {
    "level_1": "CIFAR-10 corrupted at level 1",
    "level_3": "CIFAR-10 corrupted at level 3",
    "foreign": "SVHN",
}
_CLAIMS = (
    Claim(
        "Wang, table 4",
        "On CIFAR-10 the searched network is about as accurate as the ensemble: within 0.01",
        _as_accurate_as_the_ensemble,
    ),
    *(
        _EXPERIMENT.nas_claim(
            "Wang, table 4",
            f"Its delta certainty on {name} is the best of the five",
            f"{shift}_delta_certainty",
        )
        for shift, name in _SHIFTED.items()
    ),
    Claim(
        "Wang, abstract",
        "On CIFAR-10 it is at least 2.9 times as fast as the ensemble and dropout",
        partial(shared.nas_is_faster, others=("ensemble", "dropout"), factor=2.9),
    ),
    Claim(
        "Antorán, images",
        "On corrupted CIFAR-10, a DUN has a lower NLL than one network, and no baseline is both "
        "better and faster",
        partial(shared.dun_is_efficient, figure="mean_corruption_nll"),
    ),
    shared.pruning_claim("On CIFAR-10, which the talk does not try,"),
)

SUITE = _EXPERIMENT.suite("CIFAR-10", _CLAIMS)
