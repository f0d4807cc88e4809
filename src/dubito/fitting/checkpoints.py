"""A folder from which a broken fit carries on. It holds tensors and JSON, and no pickle."""

import hashlib
import json
import secrets
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
from torch import Tensor

from dubito.arrays import Array
from dubito.atomic import check_writable, write_atomically
from dubito.config import FitOptions
from dubito.data.encoded import Encoded, EncodedTable
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.nn.inputs import default_device

FORMAT = 1

_MANIFEST = "checkpoint.json"
_DIGEST_BYTES = 32
_REMEDY = "Name an empty checkpoint directory, or delete this one, to start again."


class Checkpoints:
    """The latest snapshot of each stage of one fit."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder = folder
        self.seed = seed

    @classmethod
    def open(cls, folder: Path, data: TrainingSet, options: FitOptions) -> Self:
        """Start a checkpoint, or take up the one that the same data and settings left."""
        identity = _identity(data, options)
        manifest = folder / _MANIFEST
        if manifest.exists() and not _is_abandoned(manifest):
            return cls(folder, _matching_seed(manifest, identity))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot make the checkpoint directory {folder}: {error.strerror}. Name another."
            ) from error
        check_writable(manifest)
        if any(folder.glob("*.stage")):
            raise InputError(f"{folder} holds saved stages but no {_MANIFEST}. {_REMEDY}")
        identity.setdefault("seed", fresh_seed())
        write_atomically(manifest, json.dumps({"format": FORMAT} | identity, indent=2).encode())
        return cls(folder, identity["seed"])

    def save(self, stage: str, snapshot: dict[str, Tensor]) -> None:
        content = safetensors.torch.save(snapshot)
        write_atomically(self._path(stage), hashlib.sha256(content).digest() + content)

    def load(self, stage: str) -> dict[str, Tensor] | None:
        path = self._path(stage)
        if not path.exists():
            return None
        stored = path.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() != digest:
            raise InputError(f"{path} is damaged. Delete it, and that stage will be run again.")
        return safetensors.torch.load(content)

    def _path(self, stage: str) -> Path:
        return self.folder / f"{stage.replace(' ', '-')}.stage"


def fresh_seed() -> int:
    """A seed that takes nothing from any global random state."""
    return secrets.randbits(32)


def _identity(data: TrainingSet, options: FitOptions) -> dict[str, Any]:
    """All that the trained weights depend on, as it reads back from JSON."""
    digest = hashlib.sha256(json.dumps([data.schema.to_json(), data.target.to_json()]).encode())
    for array in chain(_arrays(data.inputs), (data.targets, data.weights, data.groups)):
        digest.update(np.ascontiguousarray(array).tobytes())
    identity = {
        "data": digest.hexdigest(),
        "method": options.method,
        "effort": options.effort,
        "time_limit": options.time_limit and float(options.time_limit),
        "max_latency_ms": options.max_latency_ms and float(options.max_latency_ms),
        "augment": json.loads(json.dumps(options.augment)),
        "device": default_device().type,  # each kind has its own random generator
        "config": json.loads(json.dumps(options.config.to_json())),
    }
    return identity if options.seed is None else identity | {"seed": int(options.seed)}


def _arrays(inputs: Encoded) -> Iterator[Array]:
    if isinstance(inputs, EncodedTable):
        yield from (inputs.numbers, inputs.codes)
    else:
        yield from (inputs.take(slice(i, i + 1000)).load() for i in range(0, len(inputs), 1000))


def _is_abandoned(manifest: Path) -> bool:
    """Whether a fit was refused, or broke, before it saved any work here."""
    try:
        is_ours = json.loads(manifest.read_bytes())["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return is_ours and not any(manifest.parent.glob("*.stage"))


def _matching_seed(manifest: Path, identity: dict[str, Any]) -> int:
    try:
        saved = json.loads(manifest.read_bytes())
        version, seed = int(saved["format"]), int(saved["seed"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{manifest} is not a dubito checkpoint. {_REMEDY}") from error
    if version > FORMAT:
        raise InputError(
            f"{manifest} has format {version}, and this version reads up to {FORMAT}. "
            "Upgrade dubito."
        )
    for name, value in identity.items():
        if saved.get(name) != value:
            cause = "other data" if name == "data" else f"{name} {saved.get(name)}, not {value}"
            raise InputError(
                f"The checkpoint in {manifest.parent} was made with {cause}. {_REMEDY}"
            )
    return seed
