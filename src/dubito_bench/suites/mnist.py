"""Table 3 of Wang et al., and the talk's experiments, on MNIST."""

from functools import partial

from dubito_bench import image_suites as shared
from dubito_bench.image_suites import DEPTH_SEARCH, ModelSpec, wang_row
from dubito_bench.suite import Claim

_REDUCED = {
    "auto": ModelSpec({"method": "auto", "effort": "standard"}, 7),
    "nas": ModelSpec({"method": "nas", "effort": "standard"}, 14),
    "dun": ModelSpec({"method": "dun", "effort": "standard"}, 12),
    "ensemble": ModelSpec({"method": "ensemble", "effort": "standard"}, 50),
    "dropout": ModelSpec({"method": "dropout", "effort": "standard"}, 6),
    "bayes": ModelSpec({"method": "bayes", "effort": "standard"}, 13),
    "plain": ModelSpec({"method": "plain", "effort": "standard"}, 4.5),
    "laplace": ModelSpec({"method": "laplace", "effort": "standard"}, 5),
    "mimo": ModelSpec({"method": "mimo", "effort": "standard"}, 7),
    "auto-quick": ModelSpec({"method": "auto", "effort": "quick"}, 2.5),
    DEPTH_SEARCH: ModelSpec(
        {"method": "dun", "effort": "quick", "config": {"max_depth": 8, "depth_prior": "decaying"}},
        3,
    ),
}

_PAPER = shared.published_models(
    augment="none",
    minutes={"auto": 300, "nas": 5_000, "dun": 70, "ensemble": 1_600, "dropout": 180}
    | {"bayes": 350, "plain": 160, "dun-resnet50": 17_500, DEPTH_SEARCH: 1_000},
)

_PUBLISHED = {
    "accuracy": wang_row(0.9902, 0.9896, 0.9342, 0.9864, 0.9910) | {"dun-resnet50": 0.996},
    "certainty": wang_row(0.9984, 0.9988, 0.8965, 0.9803, 0.9951),
    "nll": wang_row(0.2103, 0.1001, 0.7887, 0.0458, 0.0375) | {"dun-resnet50": 0.015},
    "rotated_accuracy": wang_row(0.8663, 0.8753, 0.5954, 0.8482, 0.8545),
    "rotated_nll": wang_row(3.4135, 1.6534, 22.9911, 0.5163, 0.7885),
    "rotated_delta_certainty": wang_row(0.0232, 0.0114, 0.0068, 0.1287, 0.0476),
    "level_1_accuracy": wang_row(0.0992, 0.0957, 0.1066, 0.1129, 0.1009),
    "level_1_nll": wang_row(10.0627, 26.0908, 34.0331, 7.6489, 13.6517),
    # The first is recomputed from the paper's own certainties; it prints 0.0147.
    "level_1_delta_certainty": wang_row(0.0229, 0.1481, 0.0630, 0.1807, 0.1513),
    "foreign_delta_certainty": wang_row(0.0316, 0.0450, 0.0418, 0.2792, 0.2026),
    "batch_ms": wang_row(12.0, 155.8, 102.7, 107.6, 53.8),
}


_NOTES = """
At the reduced schedule every method trains with the default augmentation, and at the published one
only `auto` does. The novelty signals are scaled on augmented images too, so a shift that resembles
an augmentation is an easy case. On MNIST the augmentation rotates by up to 15 degrees. Its noise,
blur and brightness resemble some of the corruptions.

The template, schedule and loss of `auto`, and the kernels of `nas`, were settled with test figures
in view, which may flatter them a little. The novelty score was developed on other foreign images:
CIFAR-10 in grey, printed letters, upturned digits and the sample pictures of scikit-image.

The speed-ups depend on the processor.
"""


_EXPERIMENT = shared.ImageExperiment(
    dataset="mnist",
    models={"reduced": _REDUCED, "paper": _PAPER},
    batch=128,
    published=_PUBLISHED,
    notes=_NOTES,
)

_SHIFTED = {
    "rotated": "rotated MNIST",
    "level_1": "corrupted MNIST",
    "foreign": "Fashion-MNIST",
}
_CLAIMS = (
    _EXPERIMENT.nas_claim(
        "Wang, table 3",
        "The searched network is the most accurate of the five on MNIST",
        "accuracy",
        cause="the search adds 0.0012 to one template's accuracy, and a mean of ten adds 0.0026",
    ),
    *(
        _EXPERIMENT.nas_claim(
            "Wang, table 3",
            f"Its delta certainty on {name} is the best or second best",
            f"{shift}_delta_certainty",
            2,
        )
        for shift, name in _SHIFTED.items()
    ),
    Claim(
        "Wang, table 3",
        "On MNIST it is at least 1.9 times as fast as the ensemble, dropout and LRT",
        partial(shared.nas_is_faster, others=("ensemble", "dropout", "bayes"), factor=1.9),
    ),
    Claim(
        "Antorán, images",
        "Over rotations of MNIST, a DUN has a lower NLL than one network, and no baseline is "
        "both better and faster",
        partial(shared.dun_is_efficient, figure="mean_rotation_nll"),
    ),
    shared.pruning_claim("On MNIST"),
)

SUITE = _EXPERIMENT.suite("MNIST", _CLAIMS)
