"""Inputs that reach the user's own network as they are: one tensor, or several by name.

A Hugging Face tokenizer or image processor may make them from text or images. It is kept as plain
data, so that prediction does not need transformers.
"""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from PIL import Image

from dubito.arrays import Array, Floats, Pixels
from dubito.data.column import UNUSED_KINDS, Scaling, TextFormat
from dubito.data.encoded import Axes, Encoded, EncodedTensors, Learned, Schema, chunks, probe_count
from dubito.data.frames import as_frame, as_numbers, as_series, column_names, find_name, is_tensor
from dubito.data.images import find_images, store
from dubito.data.kinds import stated_kinds
from dubito.data.loaders import TARGET_KEYS, as_rows
from dubito.data.numbers import NumberColumn
from dubito.data.pictures import Framing
from dubito.data.table import TableSchema, as_table
from dubito.errors import InputError, counted, listed, warn

MASK = "attention_mask"
"""The input that is 1 for a token and 0 for padding."""

EXAMPLE_ROWS = 3
"""How many `typical` rows give a schema its shapes, and are traced for an export."""

_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_PIXELS = "pixel_values"
_NO_LIMIT = 10**9  # transformers has 1e30 where a tokenizer's is unknown
_UNCROPPED_FROM = 384  # pixels; ConvNeXt's rule, which ResNet shares
_TOLERANCE = 2 / 255  # on average: torchvision's processors resize a little unlike Pillow


class _Tensors(Schema):
    """What the schemas of one input and of several share."""

    parts: tuple["TensorSchema", ...]
    kind: ClassVar[str] = "tensors"

    @property
    def network_input(self) -> tuple[str, int]:
        return "values", sum(math.prod(part.shape) for part in self.parts)

    def encode(self, rows: EncodedTensors) -> EncodedTensors:
        """Checks every row. An array of the right type is not copied."""
        given = rows.values if rows.chosen is None else [x[rows.chosen] for x in rows.values]
        values = (part.checked(x) for part, x in zip(self.parts, given, strict=True))
        return self.blank().with_arrays(*values)

    def describe(self) -> list[tuple[str, str, str]]:
        return [(x.name, "tensor", f"{x.dtype} of shape {x.form}, as given") for x in self.parts]

    def blank(self) -> EncodedTensors:
        zeros = tuple(np.zeros((1, *part.shape), part.dtype) for part in self.parts)
        return EncodedTensors(zeros, None, tuple(part.axes for part in self.parts))

    def probe(self, rng: np.random.Generator) -> tuple[dict[str, Array], Encoded]:
        """Noise of several sizes, or any tokens."""
        count = min(
            probe_count(self.network_input[1]), max(self.blank().batch_size // 4, EXAMPLE_ROWS)
        )
        probes = {part.name: part.made_up(count, rng) for part in self.parts}
        return probes, self.trace(probes)

    def trace(self, inputs: dict[str, Any]) -> Encoded:
        return self.blank().with_arrays(*(inputs[part.name] for part in self.parts))


@dataclass(frozen=True)
class TensorSchema(_Tensors):
    """The shape and the type of one row of one input."""

    shape: tuple[int, ...]  # with a usual length on each free axis
    dtype: str
    columns: tuple[str, ...] = ()  # their names, if the rows came as a table of numbers
    tokens: int | None = None  # the size of the embedding, if the graph fails on other indices
    name: str = "inputs"
    axes: Axes = ()
    longest: int | None = None  # of a free axis
    has_gaps: bool = False  # whether the network takes NaN

    @classmethod
    def learn(cls, rows: EncodedTensors, columns: tuple[str, ...] = ()) -> Learned:
        """From the rows alone. The caller fits it to the network, and only then encodes them."""
        (part,) = cls.of_each(rows)
        return Learned(replace(part, columns=columns), rows, [])

    @classmethod
    def of_each(cls, rows: EncodedTensors) -> list[Self]:
        """For each input. Floats of any precision become float32."""
        examples = rows.typical(EXAMPLE_ROWS).feeds().values()
        return [
            cls(x.shape[1:], "float32" if x.dtype.kind == "f" else x.dtype.name) for x in examples
        ]

    @property
    def parts(self) -> tuple["TensorSchema", ...]:  # type: ignore[override]
        return (self,)

    def with_parts(self, parts: Sequence["TensorSchema"]) -> "TensorSchema":
        """Another description of the same inputs."""
        return parts[0]

    @property
    def form(self) -> str:
        """As in `(3, length)`."""
        lengths = (axis or length for length, axis in zip_longest(self.shape, self.axes))
        return str(tuple(lengths)).replace("'", "")

    @property
    def table(self) -> TableSchema | None:
        unscaled = Scaling(0.0, 1.0), TextFormat(), False
        columns = tuple(NumberColumn(name, "", *unscaled) for name in self.columns)
        return TableSchema(columns) if columns else None

    def read(self, X: Any) -> tuple[EncodedTensors, pd.Index]:
        if self.columns and (isinstance(X, Mapping | pd.Series) or hasattr(X, "columns")):
            X = as_table(X, self.table).rename(columns=str)
            if lacking := [name for name in self.columns if name not in X]:
                raise InputError(f"X lacks the columns {listed(lacking)}. Give those of the fit.")
            X = X[list(self.columns)]
        elif isinstance(X, Mapping):
            if len(X) != 1:
                raise InputError(f"X has {listed(list(X))}, and the fit had one input. Give that.")
            (X,) = X.values()
        rows = self.encode(EncodedTensors((as_rows(X),)))
        return rows, X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(len(rows))

    def example(self) -> Array:
        return self.blank().values[0]

    def made_up(self, count: int, rng: np.random.Generator) -> Array:
        """[row, ...]"""
        if np.dtype(self.dtype).kind != "f":
            return rng.integers(self.tokens or 2, size=(count, *self.shape)).astype(self.dtype)
        sizes = np.geomspace(0.1, 1, count)
        return np.stack([rng.normal(0, size, self.shape) for size in sizes]).astype(self.dtype)

    def checked(self, values: Array, first_row: int = 0) -> Array:
        """In the network's type, from [row, ...] or from [row] of arrays."""
        if values.dtype == object:
            rows = (self.checked(row[None], i)[0] for i, row in enumerate(values))
            return np.fromiter(rows, object)
        if values.shape == (0,):
            return self.example()[:0]
        self._check_shape(values.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            cast = values.astype(self.dtype, copy=False)
        for chunk in chunks(EncodedTensors((cast, values))):
            own, given = chunk.feeds().values()
            self._check_values(own, given, first_row + chunk.chosen[0])
        return cast

    @property
    def _place(self) -> str:
        return "X" if self.name == TensorSchema.name else f"X[{self.name!r}]"

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        given = list(zip_longest(shape[1:], self.shape, self.axes))
        if len(shape) != 1 + len(self.shape) or any(a != b for a, b, free in given if not free):
            raise InputError(
                f"{self._place} has shape {shape}, and the network takes rows of shape "
                f"{self.form}. Give a batch of those; a single one is X[None]."
            )
        for length in (length for length, _, free in given if free):
            if not 0 < length <= (self.longest or length):
                raise InputError(
                    f"{self._place} has a row of length {length:,}, and the network takes "
                    f"{f'1 to {self.longest:,}' if self.longest else 'at least 1'}. Shorten long "
                    "rows, and leave out empty ones."
                )

    def _check_values(self, cast: Array, given: Array, first_row: int) -> None:
        if cast.dtype.kind == "f":
            is_sound = ~np.isinf(cast) if self.has_gaps else np.isfinite(cast)
            wanted = "finite numbers"
        elif self.tokens is None:
            is_sound, wanted = cast == given, f"values of type {self.dtype}"
        else:
            is_sound = (cast == given) & (cast >= 0) & (cast < self.tokens)
            wanted = f"tokens from 0 to {self.tokens - 1}"
        if not is_sound.all():
            place = tuple(np.argwhere(~is_sound)[0])
            raise InputError(
                f"Row {first_row + place[0] + 1:,} of {self._place} holds {given[place]}, and the "
                f"network takes {wanted}. Correct or remove such rows."
            )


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
            is_one_row = isinstance(X, Mapping) and any(isinstance(x, str) for x in X.values())
            frame = as_frame([dict(X)] if is_one_row else X)
            places = [find_name(name, column_names(frame)) for name in self.columns]
            frame = frame.iloc[:, places] if places else frame
        else:
            are_pairs = isinstance(X, list | np.ndarray) and len(X) > 0 and np.ndim(X[0]) == 1
            frame = as_frame(X) if are_pairs else as_series(X, "X").to_frame()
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
        """Compares both on a non-square image of patches, where another crop or scale shows."""
        patches = np.random.default_rng(0).integers(256, size=(12, 17, 3), dtype=np.uint8)
        probe = Image.fromarray(patches).resize((510, 360), Image.Resampling.BILINEAR)
        theirs = np.asarray(processor(images=probe)[_PIXELS][0]).transpose(1, 2, 0)
        ours = np.asarray(self.framing.applied_to(probe)) / 255
        if theirs.shape != ours.shape:
            return False
        return bool(np.abs(theirs * self.std + self.mean - ours).mean() < _TOLERANCE)


@dataclass(frozen=True)
class NamedSchema(_Tensors):
    """Inputs that come in a dict or a tuple, or that a preprocessor makes of text or images."""

    parts: tuple[TensorSchema, ...]
    preprocessor: Tokenizer | ImageProcessor | None = None

    def with_parts(self, parts: Sequence[TensorSchema]) -> Self:
        """Another description of the same inputs."""
        return replace(self, parts=tuple(parts))

    def read(self, X: Any) -> tuple[EncodedTensors, pd.Index]:
        names, index = [part.name for part in self.parts], None
        if self.preprocessor and not is_prepared(X):
            X, index = self.preprocessor(X)
        elif isinstance(X, pd.DataFrame):
            X, index = {name: X[[name]] for name in names if name in X}, X.index
        elif isinstance(X, tuple) and len(X) == len(names):
            X = dict(zip(names, X, strict=True))
        elif not isinstance(X, Mapping):
            X = {names[0]: X}
        if not {*names} <= {*X} <= {*names, *TARGET_KEYS}:
            raise InputError(
                f"The fit had the inputs {listed(names)}, and X has {listed(list(X))}. Give a "
                "dict of just those, or a tuple in that order."
            )
        rows = self.encode(named_rows({name: X[name] for name in names}))
        self._check_lengths(rows)
        return rows, pd.RangeIndex(len(rows)) if index is None else index

    def passed_through(self, X: Any) -> dict[str, Any]:
        if isinstance(self.preprocessor, ImageProcessor):
            return find_images(X, self.preprocessor.column).shown()
        return {}

    def example(self) -> dict[str, Array]:
        return {part.name: part.example() for part in self.parts}

    def _check_lengths(self, rows: EncodedTensors) -> None:
        """Axes with the same name must have the same length, as tokens and their mask do."""
        seen: dict[str, tuple[str, Array]] = {}
        for part, shapes in zip(self.parts, rows.shapes(), strict=True):
            for axis, lengths in zip(part.axes, shapes.T, strict=False):
                name, first = seen.setdefault(axis, (part.name, lengths))
                if axis and not np.array_equal(first, lengths):
                    raise InputError(f"{name} and {part.name} differ in length. Pad them alike.")


def is_prepared(X: Any) -> bool:
    """Whether this is what a tokenizer or a processor gives, and not what it takes."""
    return is_tensor(X) or (isinstance(X, Mapping) and bool({"input_ids", _PIXELS} & {*X}))


def input_names(schema: Schema) -> tuple[str, ...]:
    """The names under which the network gets its inputs. A single tensor has none."""
    return tuple(part.name for part in schema.parts) if isinstance(schema, NamedSchema) else ()


def numbered(count: int) -> tuple[str, ...]:
    """Names for the inputs in a tuple, if the network has none for them."""
    return tuple(f"input_{i}" for i in range(1, count + 1))


def named_rows(X: Mapping[str, Any]) -> EncodedTensors:
    """The inputs as they are. Only their numbers of rows are checked."""
    values = tuple(map(as_rows, X.values()))
    if len(counts := {len(part) for part in values}) != 1:
        raise InputError(
            f"The inputs {listed(list(X))} have {listed(sorted(counts))} rows. Give each the "
            "same rows, along its first axis."
        )
    return EncodedTensors(values)


def table_as_tensors(
    frame: pd.DataFrame, column_types: Mapping[Any, str] | None
) -> tuple[EncodedTensors, tuple[str, ...]]:
    """The numbers of the columns that are not left out, as they are, and those columns' names."""
    kinds, frame = stated_kinds(frame, column_types), frame.rename(columns=str)
    names = [name for name, kind in kinds.items() if kind not in UNUSED_KINDS]
    others = [n for n in names if kinds[n] not in (None, "number") or not _is_numeric(frame[n])]
    if others:
        raise InputError(
            f"The network came trained, so it gets the table's numbers as they are, and these "
            f"columns hold something else: {listed(others)}. Encode them as for its training, "
            "or leave them out with --ignore (column_types). A network that is to learn "
            "dubito's encoding must begin with nn.LazyLinear."
        )
    return EncodedTensors((as_numbers(frame[names]).astype(np.float64),)), tuple(names)


def _is_numeric(series: pd.Series) -> bool:
    try:
        as_numbers(series)
    except InputError:
        return False
    return True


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
