"""The one place that tells a caller's images from a caller's table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Floats, Ints
from dubito.data.cells import name_row, spell
from dubito.data.columns import CategoryColumn
from dubito.data.encoded import Encoded
from dubito.data.frames import as_frame
from dubito.data.images.backbone import Backbone
from dubito.data.images.collection import Images, as_images, path_columns
from dubito.data.images.features import FeatureSchema
from dubito.data.images.schema import ImageSchema, ImageSize, checked_size
from dubito.data.names import find_name, listed, match_names
from dubito.data.schema import TableSchema
from dubito.data.vocabulary import case_twin_notes
from dubito.errors import InputError

Schema: TypeAlias = TableSchema | ImageSchema | FeatureSchema

_SCHEMAS: dict[str, type[TableSchema] | type[ImageSchema]] = {
    TableSchema.kind: TableSchema,
    ImageSchema.kind: ImageSchema,
}
_UNUSED_KINDS = ("id", "ignore")


class Extractor(Protocol):
    """Runs images through a backbone."""

    def __call__(
        self, images: Images, size: tuple[int, int] | None, fewest: int
    ) -> tuple[Backbone, Floats]:
        """The backbone, and [row, feature] of the first images: `fewest`, and as time allows."""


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

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: Ints) -> Self:
        """The rows at these positions."""
        return replace(self, frame=self.frame.iloc[rows])

    def learn(self) -> Learned:
        """Infer the columns, and encode them."""
        schema = TableSchema.infer(self.frame, self.column_types)
        notes = [
            note
            for column in schema.columns
            if isinstance(column, CategoryColumn)
            for note in case_twin_notes(f"Column {column.name!r}", column.levels)
        ]
        return Learned(schema, schema.encode(self.frame), notes + self._total_notes())

    def _total_notes(self) -> list[str]:
        first = self.frame.iloc[:, 0]
        label = spell(first.iloc[-1])
        if label.lower().rstrip(":") not in ("total", "totals", "grand total", "sum"):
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
        schema, notes = ImageSchema.infer(self.images, self.image_size)
        return Learned(schema, self.images.encode(schema.shape), notes + self._unused_notes())

    def learn_through(self, extractor: Extractor, order: Ints, fewest: int) -> tuple[Learned, Ints]:
        """Features, and the positions that they are of: as many of `order` as time allowed."""
        size = checked_size(self.image_size)
        backbone, features = extractor(self.images.take(order), size, fewest)
        reached = order[: len(features)]
        features = features[np.argsort(reached)]
        schema = FeatureSchema.infer(backbone, features, self.images.column)
        notes = self._unused_notes()
        if len(reached) < len(self):
            notes.append(
                f"time_limit let only {len(reached):,} of the {len(self):,} images through the "
                "backbone, and the model learned from those. To use them all, raise it."
            )
        return Learned(schema, schema.encode(features), notes), np.sort(reached)

    def _unused_notes(self) -> list[str]:
        if not self.unused:
            return []
        return [
            f"The model sees only the images, and not {listed(self.unused)}. To learn from the "
            f"table instead, leave out {self.images.column!r} with --ignore (column_types)."
        ]


def as_raw(
    X: Any, column_types: Mapping[Any, str] | None, image_size: ImageSize | None
) -> RawTable | RawImages:
    """Training inputs. An option that is for the other kind is refused."""
    if (images := as_images(X)) is not None:
        if column_types:
            raise types_on_images()
        return RawImages(images, image_size)
    frame = as_frame(X)
    if not frame.shape[1]:
        TableSchema.infer(frame)  # says so, which is plainer than any other fault
    if (raw := _images_in_table(frame, column_types, image_size)) is not None:
        return raw
    if image_size is not None:
        raise only_for_images("--image-size (image_size)")
    return RawTable(frame, column_types)


def schema_to_json(schema: Schema) -> dict[str, Any]:
    """Plain data, for the model file."""
    return {"kind": schema.kind, **schema.to_json()}


def schema_from_json(record: Mapping[str, Any], backbone: bytes | None = None) -> Schema:
    """The inverse of `schema_to_json`. `backbone` is the graph that the record leaves out."""
    if (record["kind"] == FeatureSchema.kind) != (backbone is not None):
        raise ValueError("its schema and its members disagree on whether it has a backbone")
    if backbone is not None:
        return FeatureSchema.from_json(record, backbone)
    return _SCHEMAS[record["kind"]].from_json(record)


def _images_in_table(
    frame: pd.DataFrame, column_types: Mapping[Any, str] | None, image_size: ImageSize | None
) -> RawImages | None:
    """Beside other inputs, a column names images only if they exist: it may be a mere id."""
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
