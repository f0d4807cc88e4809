"""From whatever the user gave as a backbone to the models that a search chooses among."""

import copy
import os
import warnings

import numpy as np
from torch import jit, nn

from dubito.arrays import Ints
from dubito.backbones.faults import require
from dubito.backbones.pretrained import Pretrained
from dubito.data.images.framing import Framing
from dubito.errors import DubitoWarning, InputError, gist
from dubito.progress import Progress

AUTO = ("facebook/dinov2-small", "microsoft/resnet-50")
"""What `backbone="auto"` chooses among. Both are under the Apache License 2.0."""

USUAL_SIZE = (224, 224)
_LARGEST_KEPT = 512  # pixels a side; few networks were trained on more


def load_models(
    source: object, shapes: Ints, size: tuple[int, int] | None, progress: Progress
) -> list[Pretrained]:
    """From a name on the hub, a folder, a module or `auto`.

    Only a module needs `shapes` [row, 3], those of the images, and the `size` that was asked for.
    """
    if isinstance(source, nn.Module):
        return [_at_own_shape(_copied(source), shapes, size)]
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InputError(
            "backbone must be the name of a model on Hugging Face, a folder of one, 'auto', or a "
            f"torch.nn.Module, not {source!r:.60}."
        )
    require("transformers")
    from dubito.backbones.hub import from_hub

    models, faults = [], []
    for name in AUTO if source == "auto" else [os.fspath(source)]:
        try:
            models.append(from_hub(name))
        except InputError as fault:
            faults.append(fault)
    if not models:
        raise faults[0]
    for missed in faults:
        _warn(f"backbone='auto' has one model fewer to choose from. {missed}")
    for model in models:
        if model.revision is not None and "@" not in model.name:
            progress.note(f"To pin this backbone, name it {model.name}@{model.revision}.")
    return models


def _copied(module: nn.Module) -> nn.Module:
    """So that the caller's keeps its device, its precision and its mode."""
    name = type(module).__name__
    if any(isinstance(part, jit.ScriptModule) for part in module.modules()):
        raise InputError(
            "A backbone cannot hold TorchScript, which torch.onnx.export does not read. Give the "
            "module as it was before torch.jit.script or torch.jit.trace."
        )
    if type(module).__module__.startswith("transformers."):
        raise InputError(
            f"A {name} does not know how its images are resized and normalised. Give its name, or "
            "a folder with the model and its image processor, or wrap it in a module that takes "
            "pixels from 0 to 1."
        )
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise InputError(
            f"The backbone {name} cannot be copied: {gist(error)}. Give a module that "
            "copy.deepcopy accepts."
        ) from error


def _at_own_shape(module: nn.Module, shapes: Ints, size: tuple[int, int] | None) -> Pretrained:
    """At the images' median size and their channels or, with a warning, at what it can take."""
    height, width = size or np.median(shapes[:, :2], axis=0).round().astype(int).tolist()
    own = (height, width, int(shapes[:, 2].max()))
    sizes = [size] if size else [own[:2]] * (max(own) <= _LARGEST_KEPT) + [USUAL_SIZE]
    faults = []
    for tried in sizes:
        for channels in (own[2], 1 if own[2] == 3 else 3):
            framing = Framing(*tried, tried, channels=channels)
            model = Pretrained(type(module).__name__, module, framing, keeps_size=True)
            try:
                model.features(np.zeros((2, *framing.shape), np.uint8))
            except InputError as fault:
                faults.append(fault)
                continue
            if framing.shape != own:
                _warn(
                    "The images are {} x {} x {}, but the backbone {} will see them as "
                    "{} x {} x {}, ".format(*own, model.name, *framing.shape)
                    + (
                        "since it fails on their own shape. "
                        if faults
                        else "since they are large. "
                    )
                    + "If it was trained on another size, give --image-size (image_size)."
                )
            return model
    raise faults[0]


def _warn(message: str) -> None:
    warnings.warn(message, DubitoWarning, stacklevel=3)
