"""From whatever the user gave as a backbone to a frozen one."""

import copy
import os
from dataclasses import replace

from torch import jit, nn

from dubito.backbones.exporting import freeze
from dubito.backbones.faults import require
from dubito.backbones.pretrained import Pretrained
from dubito.data.images.backbone import Backbone
from dubito.data.images.framing import Framing
from dubito.errors import InputError, gist

_USUAL_SIDE = 224


def load_backbone(source: object, size: tuple[int, int] | None = None) -> Backbone:
    """From a name on the hub, a folder or a module. `size` overrules its height and width."""
    if isinstance(source, Backbone):  # from a model file
        if size not in (None, source.shape[:2]):
            raise InputError(
                f"The backbone {source.name} is frozen at {source.shape.height} x "
                f"{source.shape.width} pixels. Leave image_size out, or give the original."
            )
        return source
    if isinstance(source, nn.Module):
        pretrained = _from_module(source)
    elif isinstance(source, str | os.PathLike) and str(source).strip():
        require("transformers")
        from dubito.backbones.hub import from_hub

        pretrained = from_hub(os.fspath(source))
    else:
        raise InputError(
            "backbone must be the name of a model on Hugging Face, a folder of one, or a "
            f"torch.nn.Module, not {source!r:.60}."
        )
    if size is not None:
        pretrained = replace(pretrained, framing=pretrained.framing.scaled_to(*size))
    return freeze(pretrained)


def _from_module(module: nn.Module) -> Pretrained:
    """A copy, so that the caller's keeps its device, its precision and its mode."""
    name = type(module).__name__
    if any(isinstance(part, jit.ScriptModule) for part in module.modules()):
        raise InputError(
            "A backbone cannot hold TorchScript, which torch.onnx.export does not read. Give the "
            "module as it was before torch.jit.script or torch.jit.trace."
        )
    try:
        own = copy.deepcopy(module)
    except Exception as error:
        raise InputError(
            f"The backbone {name} cannot be copied: {gist(error)}. Give a module that "
            "copy.deepcopy accepts."
        ) from error
    if type(module).__module__.startswith("transformers."):
        raise InputError(
            f"A {name} does not know how its images are resized and normalised. Give its name, or "
            "a folder with the model and its image processor, or wrap it in a module that takes "
            "pixels from 0 to 1."
        )
    return Pretrained(name, own, Framing(_USUAL_SIDE, _USUAL_SIDE, (_USUAL_SIDE, _USUAL_SIDE)))
