"""`auto` against a deep ensemble on images, with the ensemble run in each of three ways."""

from typing import Any

import numpy as np
import torch

from dubito import metrics
from dubito.arrays import Array
from dubito.data.encoded import EncodedImages
from dubito.fitting.devices import torch_settings
from dubito.fitting.modalities import Images
from dubito.nn.networks import Network
from dubito.runtime.file import load_model
from dubito.runtime.model import Model
from dubito.sessions import threads
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.image_scores import Answers
from dubito_bench.members import as_separate_graphs, members_of
from dubito_bench.models import fitted_image_model
from dubito_bench.public.images import FOREIGN, load_images
from dubito_bench.serving import assess_over_bare
from dubito_bench.timing import Contender, Spread, interleaved

_ROUNDS = 31


def against_ensemble(
    workspace: Workspace,
    seed: int,
    dataset: str,
    config: dict[str, int] | None,
    batches: list[int],
    for_auto: dict[str, Any] | None = None,
) -> Figures:
    """Quality on the test set, then times. A ratio is of the ensemble's faster way in ONNX."""
    configs = {"auto": (config or {}) | (for_auto or {}), "ensemble": config}
    kept = {
        method: fitted_image_model(workspace, dataset, method, seed, config=own)
        for method, own in configs.items()
    }
    auto, ensemble = (load_model(model.path) for model in kept.values())
    images, labels = load_images(workspace.data, dataset, "test")
    foreign = load_images(workspace.data, FOREIGN[dataset], "test")[0]
    figures: Figures = {}
    for name, model in (("auto", auto), ("ensemble", ensemble)):
        scores = quality(model, images, labels, foreign)
        figures |= {f"{name}_{key}": value for key, value in (scores | kept[name].cost).items()}

    members = members_of(ensemble)
    for batch in batches:
        with torch_settings(torch.device("cpu"), threads() or None), torch.inference_mode():
            contenders = _contenders(auto, ensemble, members, images[:batch])
            timings = interleaved(contenders, rounds=_ROUNDS)
        for name in contenders:
            figures |= timings.milliseconds(name).figures(f"{name}_{batch}_ms")
        fastest = np.minimum(timings.seconds["grouped"], timings.seconds["separate"])
        for name in ("assess", "proba"):
            figures |= Spread.of(fastest / timings.seconds[name]).figures(f"{name}_{batch}_ratio")
    return figures


def overhead(workspace: Workspace, seed: int, dataset: str, batch: int) -> Figures:
    """What draws, depths, novelty and the frame add to the bare network of `auto`."""
    model = fitted_image_model(workspace, dataset, "auto", seed).model
    return assess_over_bare(model, load_images(workspace.data, dataset, "test")[0], batch)


def quality(model: Model, images: Array, labels: Array, foreign: Array) -> dict[str, float]:
    ordinary, strange = Answers.of(model, images), Answers.of(model, foreign)
    return {
        "accuracy": metrics.accuracy(labels, ordinary.probabilities),
        "nll": metrics.nll(labels, ordinary.probabilities),
        "auroc": metrics.ood_auroc(ordinary.novelty, strange.novelty),
        "entropy_auroc": metrics.ood_auroc(ordinary.entropy, strange.entropy),
    }


def _contenders(
    auto: Model, ensemble: Model, members: list[Network], images: Array
) -> dict[str, Contender]:
    pixels = ensemble.schema.read(images)[0]
    assert isinstance(pixels, EncodedImages)
    tensors = Images(pixels).source().take(torch.arange(len(images)))
    return {
        "assess": lambda: auto.assess(images),
        "proba": lambda: auto.probabilities(images),
        "grouped": lambda: ensemble.probabilities(images),
        "separate": as_separate_graphs(ensemble, images),
        "eager": lambda: torch.stack([member(tensors) for member in members]).softmax(-1).mean(0),
    }
