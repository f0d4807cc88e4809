"""The one place that tells a caller's images, tables and tensors apart."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints
from dubito.data.cells import is_total, name_row, spell
from dubito.data.columns import CategoryColumn, DateColumn, NumberColumn, Scaling, UnusedColumn
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.frames import as_frame
from dubito.data.headers import check_one_header
from dubito.data.images.backbone import Backbone
from dubito.data.images.collection import Images, as_images, path_columns
from dubito.data.images.features import FeatureSchema
from dubito.data.images.schema import (
    LARGEST_SIDE,
    SMALLEST_SIDE,
    ImageSchema,
    ImageSize,
    checked_size,
)
from dubito.data.kinds import AS_ASKED, MIXED_UNITS
from dubito.data.names import check_distinct, find_name, listed, match_names, warn
from dubito.data.numerals import same_currency
from dubito.data.parsing import TextFormat
from dubito.data.schema import TableSchema, stated_kinds
from dubito.data.tensors import Bytes, TensorSchema, as_array, as_numbers, is_tensor
from dubito.data.vocabulary import case_twin_notes
from dubito.errors import InputError

Schema: TypeAlias = TableSchema | ImageSchema | FeatureSchema | TensorSchema

_SCHEMAS: dict[str, type[TableSchema | ImageSchema | TensorSchema]] = {
    TensorSchema.kind: TensorSchema,
    TableSchema.kind: TableSchema,
    ImageSchema.kind: ImageSchema,
}
_UNUSED_KINDS = ("id", "ignore")
_MOST_NOTES = 10


class Extractor(Protocol):
    """Runs images through a backbone."""

    def __call__(
        self, images: Images, targets: Array, size: tuple[int, int] | None, fewest: int
    ) -> tuple[Backbone, Floats, Floats]:
        """The backbone, and the features and `pixel_statistics` of the first images.

        Those are `fewest`, and as many more as time allows.
        """


@dataclass(frozen=True)
class Learned:
    """Training inputs, and what was found out from them."""

    schema: Schema
    inputs: Encoded
    notes: list[str]


@dataclass(frozen=True)
class RawTable:
    """A table, with the options for reading it."""

    frame: pd.DataFrame
    column_types: Mapping[Any, str] | None
    missing: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: Ints) -> Self:
        """The rows at these positions."""
        return replace(self, frame=self.frame.iloc[rows])

    def learn(self) -> Learned:
        """Infer the columns, and encode them."""
        schema = TableSchema.infer(self.frame, self.column_types, self.missing)
        table = schema.for_training().encode(self.frame)
        _warn_of_lost_columns(schema)
        notes = [
            note
            for column in schema.columns
            if isinstance(column, CategoryColumn)
            for note in case_twin_notes(f"Column {column.name!r}", column.levels)
        ]
        notes += self._total_notes() + self._marker_notes(schema, table)
        return Learned(schema.with_missing_shares(table), table, notes)

    def as_given(self) -> "RawTensors":
        """Its numbers as they are, less the columns that are to be left out."""
        frame, names = self.frame.rename(columns=str), [*map(str, self.frame)]
        check_distinct(names)
        kinds = dict.fromkeys(names, "number") | stated_kinds(self.column_types, names)
        names = [name for name in names if kinds[name] not in _UNUSED_KINDS]
        others = [n for n in names if kinds[n] != "number" or not _is_numeric(frame[n])]
        if others:
            raise InputError(
                f"The network came trained, so it gets the table's numbers as they are, and these "
                f"columns hold something else: {listed(others)}. Encode them as for its training, "
                "or leave them out with --ignore (column_types). A network that is to learn "
                "dubito's encoding must begin with nn.LazyLinear."
            )
        return RawTensors(as_numbers(frame[names]).astype(np.float32), tuple(names))

    def _marker_notes(self, schema: TableSchema, table: EncodedTable) -> list[str]:
        numbers = {column.name for column in schema.columns if isinstance(column, NumberColumn)}
        positions = {name: position for position, name in enumerate(schema.names)}
        notes = [
            note
            for name, values in zip(schema.layout.number_sources, table.numbers.T, strict=True)
            if name in numbers and (row := suspected_marker(values)) is not None
            for note in marker_notes(f"Column {name!r}", self.frame.iat[row, positions[name]])
        ]
        return notes[:_MOST_NOTES]

    def _total_notes(self) -> list[str]:
        first = self.frame.iloc[:, 0]
        label = spell(first.iloc[-1])
        if not is_total(label):
            return []
        row = name_row(first, len(first) - 1)
        return [f"The table ends with {label!r} in {row}. If that sums up the others, remove it."]


@dataclass(frozen=True)
class RawImages:
    """Images, with the options for reading them."""

    images: Images
    image_size: ImageSize | None
    unused: tuple[str, ...] = ()  # the other columns of a table of paths

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: Ints) -> Self:
        """The images at these positions."""
        return replace(self, images=self.images.take(rows))

    def learn(self) -> Learned:
        """Choose one shape, and convert every image to it."""
        images = self.images.on_own_scale()
        schema, notes = ImageSchema.infer(images, self.image_size)
        self._warn_of_unused_columns()
        return Learned(schema, images.encode(schema.shape), notes)

    def as_given(self) -> Self:
        """At their own size, unless one is asked for."""
        if self.image_size is not None:
            return self
        (height, width), *others = np.unique(self.images.shapes()[:, :2], axis=0).tolist()
        if others or min(height, width) < SMALLEST_SIDE or max(height, width) > LARGEST_SIDE:
            sizes = f"{1 + len(others):,} sizes" if others else f"{height} x {width} pixels"
            raise InputError(
                f"The network came trained, and these images, of {sizes}, must be resized for it. "
                "Give the size that it was trained on, with --image-size (in Python, image_size)."
            )
        return replace(self, image_size=(height, width))

    def learn_through(
        self, extractor: Extractor, targets: Array, order: Ints, fewest: int
    ) -> tuple[Learned, Ints]:
        """Features, and the positions that they are of: as many of `order` as time allowed."""
        size, images = checked_size(self.image_size), self.images.on_own_scale()
        backbone, features, statistics = extractor(images.take(order), targets[order], size, fewest)
        reached = order[: len(features)]
        features, statistics = (rows[np.argsort(reached)] for rows in (features, statistics))
        schema = replace(FeatureSchema.infer(backbone, features, images.column), white=images.white)
        self._warn_of_unused_columns()
        notes = []
        if len(reached) < len(self):
            notes.append(
                f"time_limit let only {len(reached):,} of the {len(self):,} images through the "
                "backbone, and the model learned from those. To use them all, raise it."
            )
        return Learned(schema, schema.encode(features, statistics), notes), np.sort(reached)

    def _warn_of_unused_columns(self) -> None:
        if self.unused:
            warn(
                f"The model sees only the images, and not {listed(self.unused)}. To learn from the "
                f"table instead, leave out {self.images.column!r} with --ignore (column_types)."
            )


@dataclass(frozen=True)
class RawTensors:
    """Rows that reach the user's own network as they are."""

    values: Array  # [row, ...]
    columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Ints) -> Self:
        """The rows at these positions."""
        return replace(self, values=self.values[rows])

    def learn(self) -> Learned:
        """Note their shape and their type, and check them."""
        schema = TensorSchema.infer(self.values, self.columns)
        return Learned(schema, schema.encode(self.values), [])


Raw: TypeAlias = RawTable | RawImages | RawTensors
Reader: TypeAlias = Callable[
    [Any, Mapping[Any, str] | None, ImageSize | None, tuple[str, ...]], Raw
]


def for_own_network(
    X: Any,
    column_types: Mapping[Any, str] | None,
    image_size: ImageSize | None,
    missing: tuple[str, ...] = (),
    *,
    is_trained: bool,
) -> Raw:
    """`as_raw`, but tensors and arrays stay as they are, except for NumPy's uint8 images.

    A network that `is_trained` knows neither our encoding of a table nor our size for images.
    """
    if isinstance(X, np.ndarray):
        are_images = X.dtype == np.uint8 and X.ndim > 2 and not isinstance(X, Bytes)
        is_as_given = X.dtype.kind in "fiub" and not are_images
    else:
        is_as_given = is_tensor(X) or (isinstance(X, list | tuple) and all(map(is_tensor, X)))
    if not is_as_given:
        raw = as_raw(X, column_types, image_size, missing)
        return raw.as_given() if is_trained else raw
    if column_types or image_size is not None:
        raise InputError(
            "These inputs reach the network as they are, so column_types and image_size have "
            "nothing to change. Leave them out."
        )
    return RawTensors(as_numbers(X))


def as_raw(
    X: Any,
    column_types: Mapping[Any, str] | None,
    image_size: ImageSize | None,
    missing: tuple[str, ...] = (),
) -> RawTable | RawImages:
    """Training inputs. An option that is for another kind is refused."""
    X = as_array(X)
    if (images := as_images(X)) is not None:
        if column_types:
            raise types_on_images()
        return RawImages(images, image_size)
    frame = as_frame(X)
    if not frame.shape[1]:
        TableSchema.infer(frame)  # raises the clearest error
    if (raw := _images_in_table(frame, column_types, image_size)) is not None:
        return raw
    if image_size is not None:
        raise only_for_images("--image-size (image_size)")
    check_one_header(frame, missing)
    return RawTable(frame, column_types, missing)


def columns_of(schema: Schema) -> TableSchema | None:
    """The columns that a review can name, if the rows came as a table."""
    if isinstance(schema, TensorSchema) and schema.columns:
        unscaled = Scaling(0.0, 1.0), TextFormat(), False
        return TableSchema(tuple(NumberColumn(name, "", *unscaled) for name in schema.columns))
    return schema if isinstance(schema, TableSchema) else None


def cells_of(inputs: Encoded, columns: TableSchema) -> EncodedTable:
    """The rows under their schema's `columns_of`."""
    if isinstance(inputs, EncodedTable):
        return inputs
    return EncodedTable(inputs.load(), np.zeros((len(inputs), 0), np.int64), columns.layout)


def schema_to_json(schema: Schema) -> dict[str, Any]:
    """Plain data, for the model file."""
    record = schema.to_json(full=True) if isinstance(schema, TableSchema) else schema.to_json()
    return {"kind": schema.kind, **record}


def schema_from_json(record: Mapping[str, Any], backbone: bytes | None = None) -> Schema:
    """The inverse of `schema_to_json`. `backbone` is the graph that the record leaves out."""
    if (record["kind"] == FeatureSchema.kind) != (backbone is not None):
        raise ValueError("its schema and its members disagree on whether it has a backbone")
    if backbone is not None:
        return FeatureSchema.from_json(record, backbone)
    return _SCHEMAS[record["kind"]].from_json(record)


def suspected_marker(values: Floats) -> int | None:
    """A row of an extreme value that repeats far from all the others, as -999 for a gap does."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) <= 12:
        return None
    for end, nearest, others in ((0, 1, distinct[1:]), (-1, -2, distinct[:-1])):
        lower, upper = float(others[len(others) // 20]), float(others[-1 - len(others) // 20])
        if (
            counts[end] >= 3
            and abs(float(distinct[end]) - float(distinct[nearest])) > upper - lower
        ):
            return int((values == distinct[end]).argmax())
    return None


def marker_notes(place: str, cell: object) -> list[str]:
    """The note for a cell that `suspected_marker` found. Zero is usually meant."""
    text = spell(cell).removesuffix(".0")
    note = (
        f"{place} often has {text}, far from its other values. If that marks a gap, give "
        f"--missing={text} (in Python, missing)."
    )
    return [note] if text.strip("0.,") else []


def _is_numeric(column: pd.Series) -> bool:
    try:
        as_numbers(column)
    except InputError:
        return False
    return True


def _warn_of_lost_columns(schema: TableSchema) -> None:
    """Names each input that is left out unasked, or whose values cannot be compared."""
    unused = [c for c in schema.columns if isinstance(c, UnusedColumn) and c.remark != AS_ASKED]
    if unused:
        shown = ", ".join(f"{column.name!r} ({column.remark})" for column in unused[:30])
        rest = f" and {len(unused) - 30:,} more, which `dubito show` lists" * (len(unused) > 30)
        warn(
            f"Left out of the model: {shown}{rest}. To use such a column, or to confirm that it "
            "is an id or ignored, give --column-types NAME=KIND (in Python, column_types)."
        )
    for column in schema.columns:
        signs = column.format.currencies if isinstance(column, NumberColumn) else ()
        if not all(same_currency(first, second) for first in signs for second in signs):
            warn(f"Column {column.name!r} mixes {listed(signs)}, read as one. Convert it.")
        if isinstance(column, DateColumn) and column.format.far_days:
            days = listed([str(np.datetime64(int(day), "D")) for day in column.format.far_days])
            warn(f"Column {column.name!r} repeats {days}, far from its other dates: read as a gap.")
        if isinstance(column, CategoryColumn) and MIXED_UNITS in column.remark:
            warn(
                f"Column {column.name!r} is read as a category, since {MIXED_UNITS}. Convert "
                "them, or declare any markers for a gap with --missing (in Python, missing)."
            )


def _images_in_table(
    frame: pd.DataFrame, column_types: Mapping[Any, str] | None, image_size: ImageSize | None
) -> RawImages | None:
    """Beside other inputs, a column names images only if they exist: it may be just an id."""
    kinds = column_types if isinstance(column_types, Mapping) else {}
    names = [str(label) for label in frame.columns]
    typed = match_names([str(name) for name in kinds], names).values()
    free = [name for position, name in enumerate(names) if position not in typed]
    is_alone = len(free) == 1 and all(kind in _UNUSED_KINDS for kind in kinds.values())
    found = [
        images
        for images in path_columns(frame)
        if images.column in free and (is_alone or images.any_file_exists())
    ]
    if not found:
        return None
    if len(found) > 1:
        raise InputError(
            f"The columns {listed([images.column for images in found])} all hold paths of images. "
            "Leave out all but one with --ignore (column_types)."
        )
    for name, kind in kinds.items():
        find_name(str(name), names)
        if kind not in _UNUSED_KINDS:
            raise types_on_images()
    return RawImages(found[0], image_size, tuple(name for name in free if name != found[0].column))


def only_for_images(option: str) -> InputError:
    """The refusal of an option that a table cannot have."""
    return InputError(
        f"{option} is for images, and this is a table with no column of paths to existing "
        "images. Leave it out."
    )


def types_on_images() -> InputError:
    """The refusal of an option that only a table can have."""
    return InputError(
        "--column-types and --ignore (column_types) are for tables, and these are images. "
        "Leave them out."
    )
