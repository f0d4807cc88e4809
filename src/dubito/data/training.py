"""The caller's inputs and targets, checked and made ready for training.

This is the one place that tells tables, images and tensors apart. From here on, the `Schema` and
the `Target` stand for the kind of data.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from dubito.arrays import Array, Floats, Ints
from dubito.data import effects
from dubito.data.cells import Cells, as_markers, category_gaps, name_row, without_markers
from dubito.data.column import UNUSED_KINDS
from dubito.data.encoded import Encoded, EncodedTable, Learned, Schema
from dubito.data.features import Extractor, learn_features
from dubito.data.frames import (
    as_array,
    as_frame,
    as_series,
    check_aligned,
    column_names,
    find_column,
    find_name,
    match_names,
    name_list,
    one_per_row,
)
from dubito.data.headers import check_one_header
from dubito.data.images import Images, ImageSchema, ImageSize, as_images, path_columns
from dubito.data.kinds import with_exposure
from dubito.data.numbers import parse_numbers
from dubito.data.splits import MIN_ROWS, Times, join_groups, order_notes, repeated_rows
from dubito.data.subgroups import Subgroups
from dubito.data.table import TableSchema
from dubito.data.targets import Labels, Quantity, Target, missing_targets
from dubito.data.tensors import TensorSchema, table_as_tensors
from dubito.data.terms import Encoder
from dubito.errors import InputError, counted, listed, warn

_MAY_BE_FAMILIAR = ("number", "date", "category", "boolean", *UNUSED_KINDS)


class Raw(NamedTuple):
    """Training inputs of one kind, and the function that learns a schema from the usable rows."""

    rows: Any  # a frame, `Images` or `EncodedTensors`; each has `len` and `take`
    learn: Callable[..., Learned]


ColumnTypes: TypeAlias = Mapping[Any, str] | None
Reader: TypeAlias = Callable[[Any, ColumnTypes, ImageSize | None, tuple[str, ...]], Raw]


def as_raw(
    X: Any,
    column_types: ColumnTypes,
    image_size: ImageSize | None,
    missing: tuple[str, ...] = (),
    *,
    as_given: bool = False,
) -> Raw:
    """Training inputs as images or as a table. An option that is for the other kind is refused.

    `as_given` is for a trained network, which knows neither our encoding nor our size for images.
    """
    images = as_images(X := as_array(X))
    if images is not None and column_types:
        raise types_on_images()
    if images is None:
        images = _images_in_table(frame := as_frame(X), column_types)
    if images is not None:
        size = images.common_size() if as_given and image_size is None else image_size
        return Raw(images, partial(ImageSchema.learn, image_size=size))
    if not frame.shape[1]:
        raise InputError(
            f"The table has 0 feature(s) (shape={frame.shape}) while a minimum of 1 is "
            "required. It needs a column besides the target."
        )
    if image_size is not None:
        raise InputError(
            "--image-size (image_size) is for images, and this is a table with no column of paths "
            "to existing images. Leave it out."
        )
    check_one_header(frame, missing)
    if as_given:
        rows, names = table_as_tensors(frame, column_types)
        return Raw(rows, partial(TensorSchema.learn, columns=names))
    return Raw(frame, partial(TableSchema.learn, column_types=column_types, missing=missing))


@dataclass(frozen=True)
class TrainingSet:
    """The usable rows, encoded."""

    schema: Schema
    target: Target
    inputs: Encoded
    targets: Array  # [row] positions in the classes, or float64 quantities
    weights: Floats  # [row] with mean 1
    groups: Ints  # [row] dense ids; a split keeps each group on one side
    owners: Ints  # [row] the groups as the user stated them; else each row is its own
    kept: Ints  # [row] positions in the caller's X
    repeated_rows: int  # rows whose encoded inputs equal an earlier row's
    notes: tuple[str, ...]  # what the user should know about how the data was taken
    times: Times | None = None  # if the latest rows are to be held out
    unfamiliar: Encoded | None = None  # examples for the detector; no network sees them
    weight_column: str | None = None  # the names that the weights and the groups came under
    group_column: str | None = None
    subgroups: Subgroups | None = None
    levels: Ints | None = None  # [row, column] of the `subgroups`

    def __len__(self) -> int:
        return len(self.targets)

    def with_target(self, target: Target) -> Self:
        """The same rows under a target that may have more classes."""
        if not (isinstance(self.target, Labels) and isinstance(target, Labels)):
            return self
        targets = target.encode(self.target.classes)[self.targets]
        return replace(self, target=target, targets=targets)

    def with_unfamiliar(self, X: Any) -> Self:
        """With examples of rows that must be called unfamiliar, read as new rows are."""
        try:
            examples = self.schema.read(X)[0]
        except InputError as error:
            raise InputError(f"In the unfamiliar examples: {error}") from error
        if len(examples) < 2 or not examples.patterns().any():
            raise InputError(
                "At least 2 different unfamiliar examples are needed, to learn from one and to "
                "test on another. Give more, or none."
            )
        return replace(self, unfamiliar=examples)

    def with_subgroups(self, X: Any, names: Any) -> Self:
        """With the levels of these columns of `X`, which is the whole table as it was given."""
        if not (names := name_list(names, "subgroups")):
            return self
        (schema, table), frame = self._as_table("subgroups"), as_frame(X)
        found = (find_column(frame, name) for name in names)
        columns = {str(series.name): series.iloc[self.kept] for series in found}
        subgroups, levels = Subgroups.learn(columns, schema, table)
        return replace(self, subgroups=subgroups, levels=levels)

    def with_familiar(self, names: Any) -> Self:
        """With these columns as the schema's `always_familiar`."""
        if not (names := name_list(names, "always_familiar")):
            return self
        schema, _ = self._as_table("always_familiar")
        columns = [schema.columns[find_name(str(name), schema.names)] for name in names]
        for column in columns:
            if column.kind not in _MAY_BE_FAMILIAR:
                raise InputError(
                    f"always_familiar is for numbers, dates and categories, and {column.name!r} is "
                    f"{column.kind}. Leave it out."
                )
        found = tuple(dict.fromkeys(column.name for column in columns))
        return replace(self, schema=replace(schema, always_familiar=found))

    @classmethod
    def prepare(
        cls,
        X: Any,
        y: Any,
        *,
        target_type: type[Labels] | type[Quantity],
        column_types: ColumnTypes = None,
        missing: Any = (),
        image_size: ImageSize | None = None,
        extractor: Extractor | None = None,
        encoder: Encoder | None = None,
        reader: Reader = as_raw,
        sample_weight: Any = None,
        groups: Any = None,
        time: Any = None,
        exposure: Any = None,
        monotone: Any = None,
        positive_label: object = None,
    ) -> Self:
        """Leaves out rows without a target or a weight, and learns the schema from the rest."""
        markers, column_types = as_markers(missing), with_exposure(column_types, exposure)
        monotone = effects.as_directions(monotone)
        effects.check_apply(X, column_types, monotone, sample_weight, is_own=reader is not as_raw)
        rows, learn = reader(X, column_types, image_size, markers)
        if monotone and isinstance(rows, Images):  # X was a table of their paths
            raise InputError(effects.NEED_A_TABLE)

        check_aligned(X, y, "y")
        y = one_per_row(None, as_series(y), "y", len(rows))
        weights = read_weights(X, sample_weight, len(rows))
        owners = None if groups is None else one_per_row(X, groups, "groups", len(rows))
        kept, notes = _usable_rows(missing_targets(y, markers), weights)
        stated = np.arange(len(kept)) if owners is None else group_ids(owners.iloc[kept])
        times = None
        if time is not None:
            moments = one_per_row(X, time, "time", len(rows)).iloc[kept]
            times = Times.read(without_markers(moments, markers))
        if len(kept) < len(rows):
            rows, y = rows.take(kept), y.iloc[kept]
        target = replace(target_type.infer(y), missing=markers)
        targets = target.encode(y)

        if isinstance(rows, pd.DataFrame):
            learned = learn(rows, encoder=encoder, owners=None if owners is None else stated)
        elif extractor is None:
            learned = learn(rows)
        else:  # a time limit may stop the backbone before it has reached every image
            strata = target.strata(targets)
            learned, reached = learn_features(rows, image_size, extractor, targets, strata)
            kept, y, targets = kept[reached], y.iloc[reached], targets[reached]
            stated, times = pd.factorize(stated[reached])[0], times and times.take(reached)
        schema, inputs, input_notes = learned
        if isinstance(schema, TableSchema) and isinstance(inputs, EncodedTable):
            effects.check_exposure(schema, target, targets)
            if monotone:
                schema = effects.with_directions(schema, monotone, target, y, positive_label)
                # Not `schema.layout` itself, which lacks the axes of the training rows' texts.
                layout = replace(inputs.layout, directions=schema.layout.directions)
                inputs = replace(inputs, layout=layout)

        patterns = _patterns(rows, schema, inputs)
        joined, group_notes = join_groups(stated, patterns, inputs, targets)
        group_notes += times.notes(joined) if times else order_notes(inputs)
        weights = weights[kept] / weights[kept].max()  # so that the sum cannot overflow
        return cls(
            schema=schema,
            target=target,
            inputs=inputs,
            targets=targets,
            weights=weights / weights.mean(),
            groups=joined,
            owners=stated,
            kept=kept,
            repeated_rows=repeated_rows(patterns),
            notes=(*notes, *group_notes, *input_notes, *target.notes(y, targets)),
            times=times,
            weight_column=_column_name(sample_weight, X, target.name),
            group_column=_column_name(groups, X, target.name),
        )

    def _as_table(self, option: str) -> tuple[TableSchema, EncodedTable]:
        """The schema and the inputs, or a refusal of an option that only a table can have."""
        if isinstance(self.schema, TableSchema) and isinstance(self.inputs, EncodedTable):
            return self.schema, self.inputs
        raise InputError(
            f"{option} is for a table that dubito encodes, and not for images or for the inputs of "
            "a trained network. Leave it out."
        )


def group_ids(owners: pd.Series) -> Ints:
    """[row] dense ids. A row without a group is a group of its own."""
    cells = Cells.of(owners)
    ids = pd.factorize(np.array(cells.spellings, dtype=object))[0][cells.index]
    alone = category_gaps(cells.spellings)[cells.index]
    return pd.factorize(np.where(alone, -1 - np.arange(len(ids)), ids))[0]


def read_weights(X: Any, sample_weight: Any, rows: int) -> Floats:
    """[row] from None, one weight for all, or as for `one_per_row`."""
    if sample_weight is None or isinstance(sample_weight, Real):  # a number is no column's name
        sample_weight = np.full(rows, 1.0 if sample_weight is None else sample_weight)
    series = one_per_row(X, sample_weight, "sample_weight", rows)
    weights = parse_numbers(series.rename(str(series.name or "sample_weight"))).values
    faulty = ~np.isfinite(weights) | (weights < 0)
    if faulty.any():
        row = int(faulty.argmax())
        raise InputError(
            f"The weight in {name_row(series, row)} is {weights[row]}. "
            "Each weight must be a finite number, zero or more."
        )
    if rows and not weights.any():
        raise InputError("Every weight is zero. Some rows need a weight above zero.")
    return weights


def types_on_images() -> InputError:
    """The refusal of an option that only a table can have."""
    return InputError(
        "--column-types and --ignore (column_types) are for tables, and these are images. "
        "Leave them out."
    )


def _patterns(rows: Any, schema: Schema, inputs: Encoded) -> Ints:
    """[row] dense ids, equal for rows with the same inputs. Pooled levels are told apart.

    Otherwise rows that differ only in a rare level would count as copies and be held out together.
    The network would have seen nothing like them, and the intervals would come out too wide.
    """
    parts = [inputs.patterns()]
    if isinstance(schema, TableSchema) and isinstance(inputs, EncodedTable):
        places = schema.locate(rows)
        for column, codes in zip(schema.categories, inputs.codes.T, strict=True):
            if (is_pooled := np.isin(codes, [column.new_code, column.pooled_code])).any():
                parts.append(np.where(is_pooled, group_ids(rows.iloc[:, places[column.name]]), -1))
    return pd.factorize(pd.MultiIndex.from_arrays(parts))[0] if parts[1:] else parts[0]


def _images_in_table(frame: pd.DataFrame, column_types: ColumnTypes) -> Images | None:
    """The table's column of paths. Beside other inputs it may be an id, so its files must exist."""
    kinds, names = column_types if isinstance(column_types, Mapping) else {}, column_names(frame)
    typed = match_names([str(name) for name in kinds], names).values()
    free = [name for position, name in enumerate(names) if position not in typed]
    has_typed_inputs = any(kind not in UNUSED_KINDS for kind in kinds.values())
    is_alone = len(free) == 1 and not has_typed_inputs
    found = [
        x for x in path_columns(frame) if x.column in free and (is_alone or x.any_file_exists())
    ]
    if not found:
        return None
    if len(found) > 1:
        raise InputError(
            f"The columns {listed([images.column for images in found])} all hold paths of images. "
            "Leave out all but one with --ignore (column_types)."
        )
    for name in kinds:
        find_name(str(name), names)
    if has_typed_inputs:
        raise types_on_images()
    if unused := [name for name in free if name != found[0].column]:
        warn(
            f"The model sees only the images, and not {listed(unused)}. To learn from the table "
            f"instead, leave out {found[0].column!r} with --ignore (column_types)."
        )
    return found[0]


def _usable_rows(lacks_target: Array, weights: Floats) -> tuple[Ints, list[str]]:
    """The positions of the rows with a target and a weight, and a note on each kind of other."""
    reasons = {"without a target": lacks_target, "of zero weight": (weights == 0) & ~lacks_target}
    notes = [f"Left out {counted(x.sum(), 'row')} {why}." for why, x in reasons.items() if x.any()]
    kept = np.flatnonzero(~lacks_target & (weights > 0))
    if len(kept) < MIN_ROWS:
        fault = f"The data has {counted(len(kept), 'row')} to learn from (n_samples={len(kept)})"
        raise InputError(" ".join([f"{fault}, and at least {MIN_ROWS} are needed.", *notes]))
    return kept, notes


def _column_name(given: Any, X: Any, target: str | None) -> str | None:
    """The name of the column that `given` is. None if it was only computed from that column."""
    name = given if isinstance(given, str) else getattr(given, "name", None)
    if not name or str(name) == target:
        return None
    if name in list(getattr(X, "columns", ())) and not isinstance(given, str):
        return str(name) if list(X[name]) == list(given) else None
    return str(name)
