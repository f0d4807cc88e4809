"""Pretrained networks as PyTorch modules: one for images, at any size, and one for text."""

import copy
import inspect
import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import product
from typing import Any, final

import numpy as np
import torch
from torch import Tensor, jit, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from dubito.arrays import Floats, Ints, Pixels
from dubito.data.images import SMALLEST_SIDE
from dubito.data.pictures import Framing
from dubito.errors import InputError, gist, warn
from dubito.progress import Progress

AUTO = ("facebook/dinov2-small", "microsoft/resnet-50")
"""What `backbone="auto"` chooses among. Both are under the Apache License 2.0."""

AUTO_FOR_TEXT = "sentence-transformers/all-MiniLM-L6-v2"
"""What `backbone="auto"` is on a table. It is under the Apache License 2.0."""

Size = tuple[int, int]
"""A height and a width."""

_USUAL_SIZE = (224, 224)
_LARGEST_KEPT = 512  # pixels a side; few networks were trained on more
_MOST_SIZES = 16
_MOST_FEATURES = 8192
_TEXTS_AT_ONCE = 256
_MOST_TOKENS = 16  # of a word or a pair


@dataclass(frozen=True, eq=False)
class Pretrained:
    """A private copy of a pretrained module, and the preprocessing that it expects."""

    name: str
    module: nn.Module  # [row, channel, height, width] -> features, or an output of transformers
    framing: Framing
    mean: tuple[float, ...] = (0.0,)  # of each channel or of all, where white is 1
    std: tuple[float, ...] = (1.0,)
    revision: str | None = None  # the commit, if it came from the hub
    keeps_size: bool = False  # unless a latency budget needs a smaller one

    @cached_property
    def network(self) -> "PixelsToFeatures":
        return PixelsToFeatures(self)

    def features(self, pixels: Pixels) -> Floats:
        """[row, feature] of framed images, as PyTorch computes them."""
        rows, height, width, channels = pixels.shape
        try:
            with torch.no_grad():
                features: Floats = self.network(torch.tensor(pixels, device="cpu")).numpy()
            if len(features) != rows or not 0 < features.shape[1] <= _MOST_FEATURES:
                raise ValueError(f"it gave features of shape {features.shape}")
            if pixels.any() and not np.isfinite(features).all():  # a blank only tries the shape
                raise ValueError("it gave features that are not finite")
        except Exception as error:
            raise InputError(
                f"The backbone {self.name} failed on a batch of shape "
                f"{(rows, channels, height, width)}: {gist(error)}. It must give each image a "
                f"vector of at most {_MOST_FEATURES:,} features. If it needs another size, give "
                "--image-size (image_size)."
            ) from error
        return features

    def multiply_adds(self) -> int:
        """For one image. Zero if the module fails at this size."""
        try:
            with FlopCounterMode(display=False) as counter:
                self.features(np.zeros((1, *self.framing.shape), np.uint8))
        except InputError:
            return 0
        return max(int(counter.get_total_flops()) // 2, 1)

    def sizes(self) -> list[Size]:
        """Its own image size, and then smaller ones in equal steps of whole patches."""
        own = self.framing.height, self.framing.width
        patch = getattr(getattr(self.module, "config", None), "patch_size", 1)
        step = patch if isinstance(patch, int) else 1
        while max(own) > _MOST_SIZES * step:
            step *= 2
        sizes = [own]
        for longest in reversed(range(2 * step, max(own), step)):
            height, width = (step * math.ceil(side * longest / (max(own) * step)) for side in own)
            if min(height, width) >= SMALLEST_SIDE:
                sizes.append((height, width))
        return sizes

    def resized(self, size: Size) -> list["Pretrained"]:
        """The ways to run it at this size: a transformer's positions can be resized in two.

        Antialiasing usually serves better, but the model's own resizing may at a size that it was
        trained on, as DINOv2 was on crops of 98 pixels.
        """
        framing = self.framing.scaled_to(*size)
        if framing == self.framing:
            return [self]
        modules = [self.module]
        if hasattr(getattr(self.module, "embeddings", None), "interpolate_pos_encoding"):
            modules = [_FixedPositions(self.module, antialias) for antialias in (True, False)]
        return [replace(self, framing=framing, module=module) for module in modules]


@final
class PixelsToFeatures(nn.Module):
    """The whole of a backbone's graph: normalisation, the network and pooling."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__()
        self.network = pretrained.module
        self.register_buffer("mean", 255 * torch.tensor(pretrained.mean).view(-1, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(pretrained.std).view(-1, 1, 1))
        self.to("cpu", torch.float32).eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """[row, height, width, channel] uint8 -> [row, feature]"""
        pixels = (images.float().permute(0, 3, 1, 2) - self.mean) / self.std
        return _pooled(self.network(pixels.contiguous())).float()


def _pooled(output: Any) -> Tensor:
    """[row, feature] from vectors, tokens [row, token, feature] or maps [row, feature, y, x]."""
    for name in ("image_embeds", "pooler_output", "last_hidden_state"):
        if (part := getattr(output, name, None)) is not None:
            return _pooled(part)
    if not isinstance(output, Tensor):
        raise TypeError(f"it gave a {type(output).__name__}, not a tensor of features")
    match output.ndim:
        case 2:
            return output
        case 3:
            return output.mean(1)
        case 4:
            return output.mean((2, 3))
    raise TypeError(f"it gave a tensor of shape {tuple(output.shape)}, not [image, feature]")


@final
class _FixedPositions(nn.Module):
    """A transformer for one size. Its first call resizes the position embeddings for good."""

    def __init__(self, transformer: nn.Module, antialias: bool) -> None:
        super().__init__()
        shared = {id(weight): weight for weight in transformer.parameters()}
        self.transformer = copy.deepcopy(transformer, shared)
        embeddings: Any = self.transformer.embeddings
        interpolate, tables = embeddings.interpolate_pos_encoding, list[Tensor]()

        def positions(*arguments: Any, **options: Any) -> Tensor:
            """[1, token, feature]"""
            if not tables:
                with _Antialiasing() if antialias else nullcontext():
                    tables.append(interpolate(*arguments, **options).contiguous())
            return tables[0]

        embeddings.interpolate_pos_encoding = positions
        must_ask = "interpolate_pos_encoding" in inspect.signature(embeddings.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if must_ask else {}

    def forward(self, pixels: Tensor) -> Any:
        return self.transformer(pixels, **self.options)


@final
class _Antialiasing(TorchFunctionMode):
    """Forces `antialias` on every call of `interpolate`, since no model offers that option."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        forced = {"antialias": True} if func is torch.nn.functional.interpolate else {}
        return func(*args, **(kwargs or {}) | forced)


@dataclass(frozen=True)
class SentenceEncoder:
    """An `Encoder`: the mean of a transformer's last layer. It is loaded at its first use.

    It reads each word and each pair of words once, so its time does not grow with the rows. A row's
    vector is then a function of its terms, as the student is, so little is lost in distillation.
    """

    source: object  # whatever the user gave as a backbone
    progress: Progress

    @property
    def words(self) -> list[str]:
        """Tokenizers number the commonest first. Single letters and pairs of them are left out."""
        tokenizer, _ = self._loaded
        tokens = tokenizer.batch_decode([[i] for i in range(len(tokenizer))])
        return [word for word in (x.strip().lower() for x in tokens) if len(word) > 2]

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> Floats:
        """[text, feature] of length 1."""
        (tokenizer, model), found = self._loaded, dict[str, Floats]()
        cut = {"truncation": True, "max_length": _MOST_TOKENS}
        sizes = [*map(len, tokenizer(distinct := sorted(set(texts)), **cut)["input_ids"])]
        order = np.argsort(sizes, kind="stable")  # a batch then needs little padding
        for start in range(0, len(order), _TEXTS_AT_ONCE):
            batch = [distinct[i] for i in order[start : start + _TEXTS_AT_ONCE]]
            tokens = tokenizer(batch, padding=True, return_tensors="pt", **cut)
            sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
            found |= zip(batch, torch.nn.functional.normalize(sums).numpy(), strict=True)
            self.progress.update("backbone", len(found) / len(distinct))
        return np.array([found[text] for text in texts])

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """The tokenizer and the transformer."""
        source = _as_name(
            self.source,
            "On a table, backbone must be the name of a sentence encoder on Hugging Face, a folder "
            "of one, or 'auto'",
        )
        from dubito.backbones.hub import text_model

        source = AUTO_FOR_TEXT if self.source == "auto" else source
        tokenizer, model, revision = text_model(source)
        _suggest_pinning(source, revision, self.progress)
        return tokenizer, model


def load_models(
    source: object, shapes: Ints, size: Size | None, progress: Progress
) -> list[Pretrained]:
    """From a name on the hub, a folder, a module or `auto`.

    Only a module needs `shapes` [row, 3], those of the images, and the `size` that was asked for.
    """
    if isinstance(source, nn.Module):
        return [_at_own_shape(_copied(source), shapes, size)]
    given = _as_name(
        source,
        "backbone must be the name of a model on Hugging Face, a folder of one, 'auto', or a "
        "torch.nn.Module",
    )
    from dubito.backbones.hub import from_hub

    models, faults = [], []
    for name in AUTO if source == "auto" else [given]:
        try:
            models.append(from_hub(name))
        except InputError as fault:
            faults.append(fault)
    if not models:
        raise faults[0]
    for missed in faults:
        warn(f"backbone='auto' has one model fewer to choose from. {missed}")
    for model in models:
        _suggest_pinning(model.name, model.revision, progress)
    return models


def _as_name(source: object, rule: str) -> str:
    """A name or a folder for `hub`, which needs transformers. Anything else breaks the `rule`."""
    if not isinstance(source, str | os.PathLike) or not str(source).strip():
        raise InputError(f"{rule}, not {source!r:.60}.")
    if find_spec("transformers") is None:
        raise InputError(
            "A backbone needs transformers, which dubito does not install by default. "
            "Run: pip install 'dubito[backbone]'"
        )
    return str(os.fspath(source))


def _suggest_pinning(name: str, revision: str | None, progress: Progress) -> None:
    if revision is not None and "@" not in name:
        progress.note(f"To pin this backbone, name it {name}@{revision}.")


def _copied(module: nn.Module) -> nn.Module:
    """A copy, so that the caller's module keeps its device, its precision and its mode."""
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


def _at_own_shape(module: nn.Module, shapes: Ints, size: Size | None) -> Pretrained:
    """At the images' median size and their channels or, with a warning, at what it can take."""
    height, width = size or np.median(shapes[:, :2], axis=0).round().astype(int).tolist()
    own, faults = (height, width, int(shapes[:, 2].max())), []
    sizes = [size] if size else [own[:2]] * (max(own) <= _LARGEST_KEPT) + [_USUAL_SIZE]
    for tried, channels in product(sizes, (own[2], 1 if own[2] == 3 else 3)):
        framing = Framing(tried[0], tried[1], tried, channels=channels)
        model = Pretrained(type(module).__name__, module, framing, keeps_size=True)
        try:
            model.features(np.zeros((2, *framing.shape), np.uint8))
        except InputError as fault:
            faults.append(fault)
            continue
        if framing.shape != own:
            given, seen = (" x ".join(map(str, shape)) for shape in (own, framing.shape))
            warn(
                f"The images are {given}, but the backbone {model.name} will see them as {seen}, "
                f"since {'it fails on their own shape' if faults else 'they are large'}. If it "
                "was trained on another size, give --image-size (image_size)."
            )
        return model
    raise faults[0]
