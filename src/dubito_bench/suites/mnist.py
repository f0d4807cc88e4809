"""Table 3 of Wang et al., and the talk's experiments, on MNIST."""

from collections.abc import Callable, Iterator
from functools import partial

from dubito_bench import image_suites as shared
from dubito_bench.image_scores import HARMLESS
from dubito_bench.image_suites import DEPTH_SEARCH, Aim, ModelSpec, wang_row
from dubito_bench.report import against_aim
from dubito_bench.results import Results
from dubito_bench.suite import Claim

_REDUCED = {
    "auto": ModelSpec({"method": "auto", "effort": "standard"}, 3, 7),
    "template": ModelSpec(shared.TEMPLATE, 1, 7),
    "nas": ModelSpec({"method": "nas", "effort": "standard"}, 1, 9),
    "dun": ModelSpec({"method": "dun", "effort": "standard"}, 1, 12),
    "ensemble": ModelSpec({"method": "ensemble", "effort": "standard"}, 1, 50),
    "dropout": ModelSpec({"method": "dropout", "effort": "standard"}, 1, 6),
    "bayes": ModelSpec({"method": "bayes", "effort": "standard"}, 1, 13),
    "plain": ModelSpec({"method": "plain", "effort": "standard"}, 1, 4.5),
    "laplace": ModelSpec({"method": "laplace", "effort": "standard"}, 1, 5),
    "mimo": ModelSpec({"method": "mimo", "effort": "standard"}, 1, 7),
    "auto-quick": ModelSpec({"method": "auto", "effort": "quick"}, 1, 2.5),
    DEPTH_SEARCH: ModelSpec(
        {"method": "dun", "effort": "quick", "config": {"max_depth": 8, "depth_prior": "decaying"}},
        1,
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

_AIMS = (
    Aim("auto", "accuracy", least=0.993),
    Aim("auto", "nll", most=0.025),
    Aim("auto", "ece", most=0.01),
    Aim("auto", "foreign_delta_certainty", least=0.5),
    Aim("auto", "foreign_auroc", least=0.995),
    Aim("auto", "noise_auroc", least=0.995),
    Aim("auto", "foreign_unfamiliar", least=0.99),
    *(Aim("auto", f"{shift}_accuracy", least=0.98) for shift in HARMLESS),
    *(Aim("auto", f"{shift}_unfamiliar", most=0.2) for shift in HARMLESS),
    Aim("auto", "rotated_nll", most=0.52),
    Aim("auto", "cpu_minutes", most=12),
    Aim("auto", "peak_mb", most=3000),
    Aim("auto-quick", "accuracy", least=0.985),
    Aim("auto-quick", "cpu_minutes", most=3),
    Aim("nas", "accuracy", least=0.99),
    Aim("dun", "accuracy", least=0.99),
)

_NOTES = """
At the reduced schedule every method trains with the default augmentation, and at the published one
only `auto` does. The novelty signals are scaled on augmented images too, so a shift that resembles
an augmentation is an easy case.

The template, schedule and loss of `auto`, and the kernels of `nas`, were settled with test figures
in view, which may flatter them a little. The novelty score was developed on other foreign images:
CIFAR-10 in grey, printed letters, upturned digits and the sample pictures of scikit-image.

The speed-ups depend on the processor. On an AMD EPYC with AVX2, the same three architectures are 54
and 31 times as fast as the ensemble on one thread.

| Test shift | Resembles a training augmentation |
|---|---|
| blur, 0.7 pixels | yes: `blur` |
| dim, times 0.7 | yes: `brightness` |
| move, one pixel each way, wrapping round | yes: `shift` |
| rotation | on MNIST: `rotate`, which stops at 15 degrees |
| JPEG at quality 75 | no |
| the corruptions | in part: `noise`, `blur` and `brightness` |
| uniform noise | no outlier maker produces it |
"""


def _comparisons(results: Results) -> Iterator[list[str]]:
    def of(model: str, figure: str) -> float:
        return results.mean(figure, model=model)

    def speed_up(call: str, rival: str = "ensemble") -> float:
        return results.mean(f"{call}_speed_up", part="speed", rival=rival, threads="1")

    aims: dict[str, tuple[Callable[[], float], float | None, float | None]] = {
        "Speed-up of `predict_proba` over the ensemble": (partial(speed_up, "proba"), 50, None),
        "Speed-up of `assess`": (partial(speed_up, "assess"), 30, None),
        "Accuracy behind the ensemble's": (
            lambda: of("ensemble", "accuracy") - of("auto", "accuracy"),
            None,
            0.002,
        ),
        "NLL over the ensemble's": (lambda: of("auto", "nll") / of("ensemble", "nll"), None, 1.15),
        "AUROC ahead of the ensemble's": (
            lambda: of("auto", "foreign_auroc") - of("ensemble", "foreign_auroc"),
            0,
            None,
        ),
        "Time over the template's": (lambda: 1 / speed_up("proba", "template"), None, 0.67),
        "NLL over the template's": (lambda: of("auto", "nll") / of("template", "nll"), None, 1),
    }
    return ([title, *against_aim(*aim)] for title, aim in aims.items())


_EXPERIMENT = shared.ImageExperiment(
    dataset="mnist",
    models={"reduced": _REDUCED, "paper": _PAPER},
    batch=128,
    published=_PUBLISHED,
    aims=_AIMS,
    notes=_NOTES,
    comparisons=_comparisons,
)

_SHIFTED = {
    "rotated": "rotated MNIST",
    "level_1": "corrupted MNIST",
    "foreign": "Fashion-MNIST",
}
_CLAIMS = (
    Claim(
        "Wang, table 3",
        "The searched network is the most accurate of the five on MNIST",
        partial(shared.nas_place, figure="accuracy", places=1),
    ),
    *(
        Claim(
            "Wang, table 3",
            f"Its delta certainty on {name} is the best or second best",
            partial(shared.nas_place, figure=f"{shift}_delta_certainty", places=2),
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
