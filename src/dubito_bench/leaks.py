"""Searches of a model file for the rows that made it, as anyone who holds the file could do.

A search that can succeed by chance is repeated for rows that the fit never saw, and counts only
if it finds more of the fit's own.
"""

import json
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
from scipy import stats

from dubito.arrays import Array, Floats

Columns = Mapping[str, Floats]
Scaling = tuple[str, float, float]  # a column, its centre and its scale

_ROUNDING = float(np.finfo(np.float32).eps)
_DECIMALS = 4  # a value that is rounded to so many still points at its row
_BY_CHANCE = 1e-5  # for each array; a file has a hundred or so
# All the values, and then the outermost alone, where even among many rows few match by chance.
_TAILS = (0.5, 0.01)


def rows_in_file(
    path: Path, counts: Collection[int], values: Columns, unseen: Columns, names: Iterable[str]
) -> list[str]:
    """A line for each way in which the file gives away a row.

    Args:
        path: A model file.
        counts: Numbers of rows, such as the held-out ones. No array may be that long.
        values: The numbers of the fit's rows by column, with the target as `y`.
        unseen: The same of many rows that the fit never saw.
        names: The categories that only one row has.
    """
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = list(_nodes("manifest", json.loads(members["manifest.json"])))
    arrays = dict(_tensors(members))
    arrays["manifest"] = np.array([node for _, node in manifest if isinstance(node, float)])

    # A layer's width may equal a count by chance, so the networks are left out here.
    shapes = {name: array.shape for name, array in arrays.items() if name.startswith("calibration")}
    shapes |= {name: (len(node),) for name, node in manifest if isinstance(node, list)}
    found = [f"{name} has an entry for each row" for name in shapes if {*shapes[name]} & {*counts}]

    scalings = list(_scalings(manifest, values.keys()))
    for tail in _TAILS:
        ends = {column: np.quantile(cells, [tail, 1 - tail]) for column, cells in unseen.items()}
        own, others = (_as_stored(each, ends, scalings) for each in (values, unseen))
        for name, array in arrays.items():
            hits = _matches(array, own)
            if is_beyond_chance(hits, len(values["y"]), _matches(array, others), len(unseen["y"])):
                found.append(f"{name} holds {hits} values of single rows")

    if named := sum(any(name.encode() in each for each in members.values()) for name in names):
        found.append(f"the file names {named} categories of single rows")
    return list(dict.fromkeys(found))


def ends_at_targets(ends: Floats, y: Floats) -> int:
    """How many rows have their target among their own ends [row, end]."""
    gaps = np.abs(ends - y[:, None]).min(axis=1)
    return int((gaps <= _ROUNDING * (np.abs(y) + y.std())).sum())


def is_beyond_chance(hits: int, tries: int, control_hits: int, control_tries: int) -> bool:
    """The exact test of two Poisson rates, given the sum of their counts."""
    share = tries / (tries + control_tries)
    return bool(stats.binom.sf(hits - 1, hits + control_hits, share) < _BY_CHANCE)


def _nodes(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    """Every part of a JSON document, under its path."""
    yield name, node
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _nodes(f"{name}.{key}", child)


def _tensors(members: dict[str, bytes]) -> Iterator[tuple[str, Array]]:
    for member, content in members.items():
        if member.endswith(".safetensors"):
            for name, array in safetensors.numpy.load(content).items():
                yield f"{member}:{name}", array
        elif member.endswith(".onnx"):
            for tensor in onnx.load_from_string(content).graph.initializer:
                yield f"{member}:{tensor.name}", onnx.numpy_helper.to_array(tensor)


def _scalings(manifest: Sequence[tuple[str, Any]], columns: Collection[str]) -> Iterator[Scaling]:
    """Each column unscaled, and every centre and scale. One outside all columns is the target's."""
    yield from ((column, 0.0, 1.0) for column in columns)
    records = {f"{path}.": node for path, node in manifest if isinstance(node, dict)}
    homes = {
        path: node["name"] for path, node in records.items() if str(node.get("name")) in columns
    }
    for path, node in records.items():
        if all(isinstance(node.get(key), float) for key in ("center", "scale")):
            column = next((name for home, name in homes.items() if path.startswith(home)), "y")
            yield column, node["center"], node["scale"]


def _as_stored(values: Columns, ends: Columns, scalings: Iterable[Scaling]) -> Floats:
    """The values outside their column's ends, under each scaling, sorted."""
    parts = []
    for column, center, scale in scalings:
        cells, (low, high) = _fractional(values[column]), ends[column]
        parts.append((cells[(cells < low) | (cells > high)] - center) / scale)
    return np.unique(np.concatenate(parts))


def _fractional(values: Floats) -> Floats:
    """The distinct values that are not whole. Labels and counts are, and are no one row's own."""
    return np.unique(values[values % 1 != 0])


def _matches(array: Array, values: Floats) -> int:
    """How many of the sorted values are in the array, to within its numbers' own rounding."""
    stored = _fractional(array[np.isfinite(array)].astype(float))
    slack = _ROUNDING * np.abs(stored)
    slack[np.abs(stored - stored.round(_DECIMALS)) <= slack] = 0.5 * 10.0**-_DECIMALS
    return int((values.searchsorted(stored + slack) - values.searchsorted(stored - slack)).sum())
