"""A folder from which a broken fit carries on. It holds tensors and JSON, and no pickle."""

import hashlib
import json
import re
import secrets
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
from torch import Tensor, nn

from dubito.arrays import Array
from dubito.atomic import check_writable, write_atomically
from dubito.config import FitOptions
from dubito.data.encoded import Encoded
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError
from dubito.fit.stage import Stage
from dubito.nn.inputs import default_device

FORMAT = 2

_MANIFEST = "checkpoint.json"
_DIGEST_BYTES = 32
_REMEDY = "Name an empty checkpoint directory, or delete this one, to start again."

# Each part of a network under its name in format 1, in that format's order, and its name now.
_PARTS_OF_FORMAT_1 = {
    "log_noise": "log_noise",
    "gates": "body.input_block.gates",
    "relevance": "body.input_block.relevance",
    "blocks": "body.blocks",
    "head": "body.output_block",
    "posterior": "body.posterior",
    "stem.weight": "body.input_block.linear.weight",
    "stem.bias": "body.input_block.linear.bias",
    "shortcut": "body.input_block.shortcut",
    "stem": "body.input_block",
    "adapters": "body.adapters",
}


@dataclass
class Checkpoints:
    """The latest snapshot of each stage of one fit."""

    folder: Path
    seed: int
    likelihood: str | None = None  # the name of the one that a regressor's stages began with
    first_format: int = FORMAT  # a fit keeps to the plan of the version that began it

    @classmethod
    def open(cls, folder: Path, data: TrainingSet, options: FitOptions) -> Self:
        """Start a checkpoint, or take up the one that the same data and settings left."""
        identity, manifest = _identity(data, options), folder / _MANIFEST
        plan: dict[str, Any] = {}
        if manifest.exists() and not _is_abandoned(manifest):
            identity["seed"] = _matching_seed(manifest, identity)
            saved = json.loads(manifest.read_bytes())
            plan["likelihood"] = saved.get("likelihood")
            plan["first_format"] = saved.get("first_format", saved["format"])
        else:
            _prepare_folder(manifest)
            identity.setdefault("seed", fresh_seed())
        fields = {"format": FORMAT} | identity | plan
        write_atomically(manifest, json.dumps(fields, indent=2).encode())
        return cls(folder, identity["seed"], **plan)

    def keep_likelihood(self, name: str) -> None:
        manifest, self.likelihood = self.folder / _MANIFEST, name
        saved = json.loads(manifest.read_bytes()) | {"likelihood": name}
        write_atomically(manifest, json.dumps(saved, indent=2).encode())

    def save(self, stage: str, snapshot: dict[str, Tensor]) -> None:
        content = safetensors.torch.save(snapshot)
        try:
            write_atomically(self._path(stage), hashlib.sha256(content).digest() + content)
        except PermissionError as error:  # on Windows, while another program has the file open
            warnings.warn(
                f"Could not replace {error.filename}, which may be open in another program. The "
                "fit goes on, and would resume from the last checkpoint that was written.",
                DubitoWarning,
                stacklevel=2,
            )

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


def _prepare_folder(manifest: Path) -> None:
    folder = manifest.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the checkpoint directory {folder}: {error.strerror}. Name another."
        ) from error
    check_writable(manifest)
    if any(folder.glob("*.stage")):
        raise InputError(f"{folder} holds saved stages but no {_MANIFEST}. {_REMEDY}")


def _identity(data: TrainingSet, options: FitOptions) -> dict[str, Any]:
    """All that the trained weights depend on, as it reads back from JSON."""
    digest = hashlib.sha256(json.dumps([data.schema.to_json(), data.target.to_json()]).encode())
    for array in chain(_arrays(data.inputs), (data.targets, data.weights, data.groups)):
        digest.update(np.ascontiguousarray(array).tobytes())
    if data.times is not None:
        digest.update(data.times.values.tobytes())
    identity = {
        "data": digest.hexdigest(),
        "method": options.method,
        "effort": options.effort,
        "time_limit": options.time_limit and float(options.time_limit),
        "max_latency_ms": options.max_latency_ms and float(options.max_latency_ms),
        "augment": json.loads(json.dumps(options.augment)),
        "bounds": None if options.bounds == "auto" else list(options.bounds),
        "device": default_device().type,  # each kind has its own random generator
        "config": json.loads(json.dumps(options.config.to_json())),
    }
    if options.network is not None:
        identity["network"] = _weights_digest(options.network)
    return identity if options.seed is None else identity | {"seed": int(options.seed)}


def _weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256(repr(network).encode())
    for tensor in network.state_dict().values():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            digest.update(tensor.cpu().double().numpy().tobytes())
    return digest.hexdigest()


def _arrays(inputs: Encoded) -> Iterator[Array]:
    if inputs.table is not None:
        yield from inputs.feeds().values()
        return
    for start in range(0, len(inputs), 1000):  # images may not fit in memory
        yield from inputs.take(slice(start, start + 1000)).feeds().values()


def _is_abandoned(manifest: Path) -> bool:
    """Whether a fit was refused, or broke, before it saved any work here."""
    try:
        is_ours = json.loads(manifest.read_bytes())["format"] in range(1, FORMAT + 1)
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
    for name, value in ({"network": None} | identity).items():
        if saved.get(name) != value:
            causes = {"data": "other data", "network": "another network"}
            cause = causes.get(name, f"{name} {saved.get(name)}, not {value}")
            raise InputError(
                f"The checkpoint in {manifest.parent} was made with {cause}. {_REMEDY}"
            )
    return seed


def upgraded(snapshot: dict[str, Tensor], stage: Stage) -> dict[str, Tensor]:
    """A snapshot of `stage` in today's layout.

    Format 1 had other names for a network's parts, and numbered each optimiser's parameters.
    """
    if not any(key.startswith("optimiser") for key in snapshot):
        return snapshot
    numbered = [_in_order_of_format_1(groups, stage) for groups in stage.optimised_names()]

    def renamed(key: str) -> str:
        if match := re.fullmatch(r"optimiser(\d)/(\d+)/(.*)", key):
            return f"moments/{numbered[int(match[1])][int(match[2])]}/{match[3]}"
        if match := re.fullmatch(r"(module/(?:network|averaged|best)\.)(.*)", key):
            return match[1] + upgraded_name(match[2])
        return key

    return {renamed(key): tensor for key, tensor in snapshot.items()}


def upgraded_name(name: str) -> str:
    """Today's name for a network's tensor, from its name in a file of format 1 or later."""
    for old, new in _PARTS_OF_FORMAT_1.items():
        if name.startswith(old):
            return re.sub(r"^(body\.\w+\.\d+)\.(\d+\.)", _into_convs, new + name[len(old) :])
    return name


def _into_convs(match: re.Match[str]) -> str:
    return match[0] if match[1].startswith("body.adapters") else f"{match[1]}.convs.{match[2]}"


def _in_order_of_format_1(groups: list[list[str]], stage: Stage) -> list[str]:
    today = [name for name, _ in stage.named_parameters()]
    parts = [f"network.{new}" for new in _PARTS_OF_FORMAT_1.values()]

    def position(name: str) -> tuple[int, int]:
        return next((i for i, p in enumerate(parts) if name.startswith(p)), 0), today.index(name)

    ordered = [sorted(group, key=position) for group in groups]
    return [name for group in sorted(ordered, key=lambda g: position(g[0])) for name in group]
