"""A Hugging Face tokenizer or image processor as plain data, which needs no transformers to run."""

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from PIL import Image

from dubito.arrays import Array, Floats, Pixels
from dubito.data.frames import as_frame, as_series, column_names, find_name, is_tensor
from dubito.data.images import find_images, store
from dubito.data.pictures import Framing
from dubito.errors import InputError, counted, listed, warn

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_PIXELS = "pixel_values"
_NO_LIMIT = 10**9  # transformers has 1e30 where a tokenizer's is unknown
_UNCROPPED_FROM = 384  # pixels; ConvNeXt's rule, which ResNet shares
_TOLERANCE = 2 / 255  # on average: torchvision's processors resize a little unlike Pillow


def is_prepared(X: Any) -> bool:
    """Whether this is what a tokenizer or a processor gives, and not what it takes."""
    return is_tensor(X) or (isinstance(X, Mapping) and bool({"input_ids", _PIXELS} & {*X}))


@dataclass(frozen=True)
class Tokenizer:
    """From sentences, or pairs of them, to tokens. The package `tokenizers` does the work."""

    definition: str  # the JSON of tokenizer.json, set to truncate and not to pad
    names: tuple[str, ...]  # of the inputs that it makes
    longest: int | None = None  # tokens
    columns: tuple[str, ...] = ()  # that held the text, if it had names
    texts: int | None = None  # in a row: 1 or 2

    @classmethod
    def of(cls, tokenizer: Any, X: Any, longest: int | None) -> Self:
        """From one of transformers, for rows like `X` and a network of at most so many tokens."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(
                f"tokenizer must be a fast one of transformers, as AutoTokenizer gives, but is a "
                f"{type(tokenizer).__name__}. Or call it yourself, and give its output as X."
            )
        longest = min(longest or _NO_LIMIT, tokenizer.model_max_length)
        names = tuple(name for name in _FIELDS if name in tokenizer.model_input_names)
        backend = copy.deepcopy(tokenizer.backend_tokenizer)  # which is set as for its last call
        backend.no_padding()
        backend.enable_truncation(longest, direction=tokenizer.truncation_side)
        ours = cls(backend.to_str(), names, longest if longest < _NO_LIMIT else None)
        labels = ours._texts(X).columns
        columns = tuple(label for label in labels if isinstance(label, str))
        return replace(ours, columns=columns, texts=len(labels))

    def __call__(self, X: Any) -> tuple[dict[str, Any], pd.Index]:
        """The tokens of each row, unpadded, and the rows' index."""
        texts = self._texts(X)
        rows = [row if len(row) > 1 else row[0] for row in texts.itertuples(False, None)]
        encodings = self._backend.encode_batch(rows)
        if cut := sum(bool(each.overflowing) for each in encodings):
            warn(
                f"The network reads {self.longest:,} tokens, so part of the text was left out "
                f"in {counted(cut, 'row')}."
            )
        fields = {name: [getattr(each, _FIELDS[name]) for each in encodings] for name in self.names}
        return fields, texts.index

    def _texts(self, X: Any) -> pd.DataFrame:
        """[row, 1 or 2]"""
        X = [X] if isinstance(X, str) else X
        if isinstance(X, Mapping) or hasattr(X, "columns"):
            frame = as_frame([dict(X)] if _is_one_row(X) else X)
            places = [find_name(name, column_names(frame)) for name in self.columns]
            frame = frame.iloc[:, places] if places else frame
        else:
            frame = as_frame(X) if _holds_pairs(X) else as_series(X, "X").to_frame()
        if frame.shape[1] > 2:
            raise InputError(
                f"A tokenizer reads a text or a pair of texts, and X has the columns "
                f"{listed(column_names(frame))}. Give only those that hold the text."
            )
        if len(frame) and frame.shape[1] != (self.texts or frame.shape[1]):
            raise InputError(
                f"Each row of the fit had {counted(self.texts or 0, 'text')}, and each of X has "
                f"{frame.shape[1]}. Give the texts as in the fit, and no other column."
            )
        for (row, _), cell in np.ndenumerate(frame.to_numpy(object)):
            if not isinstance(cell, str):
                raise InputError(f"Row {row + 1:,} of X holds {cell!r}. Give text in every row.")
        return frame

    @cached_property
    def _backend(self) -> Any:
        try:
            import tokenizers
        except ImportError as error:
            raise InputError("To read text, this model needs: pip install tokenizers") from error
        return tokenizers.Tokenizer.from_str(self.definition)


def _is_one_row(X: Any) -> bool:
    return isinstance(X, Mapping) and any(isinstance(cell, str) for cell in X.values())


def _holds_pairs(X: Any) -> bool:
    return isinstance(X, list | np.ndarray) and len(X) > 0 and np.ndim(X[0]) == 1


@dataclass(frozen=True)
class ImageProcessor:
    """From images of any size to `pixel_values`: framed, and then standardised."""

    framing: Framing
    mean: tuple[float, ...]  # of each channel or of all, where white is 1
    std: tuple[float, ...]
    column: str | None = None  # that held the paths, if a table did

    @classmethod
    def of(cls, processor: Any) -> Self | None:
        """From one of transformers. None if that does anything more."""
        white = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
        mean, std = 0.0, 1.0
        if getattr(processor, "do_normalize", False):
            mean, std = processor.image_mean, processor.image_std
        if (framing := _framing(processor)) is None:
            return None
        means, stds = (tuple((np.ravel(part) / white).tolist()) for part in (mean, std))
        ours = cls(framing, means, stds)
        return ours if ours._agrees(processor) else None

    def for_rows(self, X: Any) -> Self:
        """One that looks for later images where `X` has them."""
        return replace(self, column=find_images(X, None).column)

    def __call__(self, X: Any) -> tuple[dict[str, Any], pd.Index]:
        """[row, channel, height, width], on disk if that is large, and the rows' index."""
        images = find_images([X] if isinstance(X, str | os.PathLike) else X, self.column)
        height, width, channels = self.framing.shape
        pieces = (self._standardised(x).tobytes() for x in images.framed(self.framing))
        values = store(pieces, (len(images), channels, height, width), np.dtype(np.float32))
        return {_PIXELS: values}, images.index

    def _standardised(self, pixels: Pixels) -> Floats:
        values: Array = (pixels / 255 - self.mean) / self.std
        return values.transpose(2, 0, 1).astype(np.float32)

    def _agrees(self, processor: Any) -> bool:
        """On an oblong of coloured patches, where any other crop or scale would show."""
        patches = np.random.default_rng(0).integers(256, size=(12, 17, 3), dtype=np.uint8)
        probe = Image.fromarray(patches).resize((510, 360), Image.Resampling.BILINEAR)
        theirs = np.asarray(processor(images=probe)[_PIXELS][0]).transpose(1, 2, 0)
        ours = np.asarray(self.framing.applied_to(probe)) / 255
        if theirs.shape != ours.shape:
            return False
        return bool(np.abs(theirs * self.std + self.mean - ours).mean() < _TOLERANCE)


def _framing(processor: Any) -> Framing | None:
    size = getattr(processor, "size", None) or {}
    resized: Any = size.get("shortest_edge") or (size.get("height"), size.get("width"))
    if resized == (None, None):
        return None
    frame: Any = (resized, resized) if isinstance(resized, int) else resized
    if getattr(processor, "crop_pct", None) and isinstance(resized, int):
        resized = int(resized / processor.crop_pct) if resized < _UNCROPPED_FROM else frame
    elif getattr(processor, "do_center_crop", False):
        frame = processor.crop_size["height"], processor.crop_size["width"]
    height, width = frame
    return Framing(height, width, resized, int(processor.resample))
