"""A folder from which a broken fit carries on. It holds tensors and JSON, and no pickle."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from dubito.arrays import Array
from dubito.atomic import check_writable, write_atomically
from dubito.config import FitOptions
from dubito.data.encoded import Encoded
from dubito.data.training import TrainingSet
from dubito.errors import InputError, warn
from dubito.fit.training import Stage
from dubito.nn.conv_network import ImageEmbedding
from dubito.nn.embedding import RepeatedValues, TableEmbedding
from dubito.runtime.migrations import lifted_snapshot

FORMAT = 3

_MANIFEST, _LOCK, _ASIDE = "checkpoint.json", "checkpoint.lock", "set-aside"
_ROUNDING = 1e-4  # by which two machines may differ, as a share of a value
_REMEDY = "Name an empty checkpoint directory, or delete this one, to start again."
_CAUSES = {
    "data": "other data, weights, groups or times, or with another way to read them, such as "
    "column_types, missing, image_size or backbone",
    "monotone": "other monotone directions",
    "exposure": "another exposure",
    "network": "another network",
    "teachers": "other teachers",
}


@contextmanager
def locked(folder: str | Path) -> Iterator[None]:
    """Keeps other fits out of the folder. The system frees the lock if the process dies."""
    lock = FileLock(Path(folder, _LOCK).absolute(), timeout=0)
    _make_folder(Path(folder))
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another fit is using the checkpoint directory {folder}. Wait for it to end, or "
            "give each fit a directory of its own."
        ) from None
    except (OSError, NotImplementedError) as error:
        raise InputError(
            f"Cannot lock the checkpoint directory {folder}: {error}. Name another."
        ) from error
    try:
        yield
    finally:
        lock.release()


@dataclass
class Checkpoints:
    """The latest snapshot of each stage of one fit. Each file is marked as that fit's."""

    folder: Path
    seed: int
    likelihood: str | None = None  # the name of the one that a regressor's stages began with
    inherited: Sequence[str] = ()  # digests of the unmarked files that an earlier format left
    identity: str = ""  # a digest of the data, the settings and the seed

    @classmethod
    def open(
        cls, folder: Path, data: TrainingSet, options: FitOptions, note: Callable[[str], None]
    ) -> Self:
        """Start a checkpoint, or take up the one that the same data and settings left."""
        identity, stated, manifest = _identity(data, options), _stated(data), folder / _MANIFEST
        if manifest.exists() and not _is_abandoned(manifest):
            saved = _matching(manifest, identity, stated)
        else:
            _prepare_folder(manifest)
            saved = {"format": FORMAT, "seed": fresh_seed()} | identity
        identity["seed"], stages = saved["seed"], sorted(folder.glob("*.stage"))
        if saved["format"] < FORMAT:
            saved["inherited"] = [_read(path)[0] for path in stages]
            note(
                "The checkpoint is from an earlier version. The fit keeps its seed and each stage "
                "that still applies, and does the rest again."
            )
        kept = {name: saved[name] for name in ("likelihood", "inherited") if name in saved}
        fields = {"format": FORMAT} | identity | stated | kept
        write_atomically(manifest, json.dumps(fields, indent=2).encode())
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        checkpoints = cls(folder, identity["seed"], identity=digest, **kept)
        for path in stages:
            if checkpoints.load(path.stem) is None:
                _set_aside(path)
                note(f"The checkpoint's {path.name} is another fit's, and was moved to {_ASIDE}/.")
        return checkpoints

    def keep_likelihood(self, name: str) -> None:
        manifest, self.likelihood = self.folder / _MANIFEST, name
        saved = json.loads(manifest.read_bytes()) | {"likelihood": name}
        write_atomically(manifest, json.dumps(saved, indent=2).encode())

    def save(self, stage: str, snapshot: dict[str, Tensor]) -> None:
        mark = torch.tensor(list(self._mark(stage)), dtype=torch.uint8, device="cpu")
        content = safetensors.torch.save(snapshot | {"mark": mark})
        try:
            write_atomically(self._path(stage), hashlib.sha256(content).digest() + content)
        except PermissionError as error:  # on Windows, while another program has the file open
            warn(
                f"Could not replace {error.filename}, which may be open in another program. The "
                "fit goes on, and would resume from the last checkpoint that was written."
            )

    def load(self, stage: str) -> dict[str, Tensor] | None:
        """None unless this fit has saved that stage."""
        if not self._path(stage).exists():
            return None
        digest, snapshot = _read(self._path(stage))
        if "mark" not in snapshot:
            return snapshot if digest in self.inherited else None
        return snapshot if bytes(snapshot.pop("mark").tolist()) == self._mark(stage) else None

    def restore(self, name: str, stage: Stage, snapshot: dict[str, Tensor]) -> bool:
        """Carry a fresh `stage` on, or else set its file aside. That may leave it half restored."""
        # Earlier versions also saved this buffer of a table's embedding.
        snapshot = {k: v for k, v in snapshot.items() if not k.endswith(".plain_group_of")}
        try:
            if self.inherited and _read(self._path(name))[0] in self.inherited:
                snapshot = self._checked(lifted_snapshot(snapshot), stage)
            stage.restore(snapshot)
        except (LookupError, RuntimeError, ValueError):
            _set_aside(self._path(name))
            return False
        return True

    def _checked(self, snapshot: dict[str, Tensor], fresh: Stage) -> dict[str, Tensor]:
        """An earlier version's snapshot must agree with a fresh stage on all that no step changes.

        Embeddings are fitted to the training rows, and `first_nll` is measured on the validation
        rows and their targets. So another division of the rows shows, as other data does.
        """
        fixed = {
            f"module/{name}": tensor.cpu()
            for path, module in fresh.named_modules(remove_duplicate=False)
            if isinstance(module, TableEmbedding | RepeatedValues | ImageEmbedding)
            for name, tensor in module.state_dict(prefix=f"{path}.").items()
        }
        if (first_nll := getattr(fresh, "first_nll", None)) is not None:
            fixed["module/first_nll"] = first_nll.cpu()
        elif (self.folder / _ASIDE).exists():
            raise ValueError("It may have learnt from a stage that was set aside.")
        for name, tensor in fixed.items():
            saved = snapshot[name]
            if saved.shape != tensor.shape or not saved.allclose(tensor, _ROUNDING, _ROUNDING / 10):
                raise ValueError(f"It has another {name}.")
        return snapshot | fixed

    def _mark(self, stage: str) -> bytes:
        return hashlib.sha256(f"{self.identity} {self._path(stage).name}".encode()).digest()

    def _path(self, stage: str) -> Path:
        return self.folder / f"{stage.replace(' ', '-')}.stage"


def fresh_seed() -> int:
    """A seed that takes nothing from any global random state."""
    return secrets.randbits(32)


def _read(path: Path) -> tuple[str, dict[str, Tensor]]:
    """A stage file's digest, and its tensors."""
    with path.open("rb") as file:
        digest, content = file.read(hashlib.sha256().digest_size), file.read()
    if hashlib.sha256(content).digest() != digest:
        raise InputError(f"{path} is damaged. Delete it, and that stage will be run again.")
    return digest.hex(), safetensors.torch.load(content)


def _set_aside(path: Path) -> None:
    """It may be somebody's days of work, so it is never deleted or overwritten."""
    (aside := path.parent / _ASIDE).mkdir(exist_ok=True)
    names = chain([path.name], (f"{path.name}.{i}" for i in count(2)))
    path.rename(next(aside / name for name in names if not (aside / name).exists()))


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make the checkpoint directory {folder}: {error.strerror}. Name another."
        ) from error


def _prepare_folder(manifest: Path) -> None:
    _make_folder(folder := manifest.parent)
    check_writable(manifest)
    if any(folder.glob("*.stage")):
        raise InputError(f"{folder} holds saved stages but no {_MANIFEST}. {_REMEDY}")


def _identity(data: TrainingSet, options: FitOptions) -> dict[str, Any]:
    """All that the trained weights depend on, as it reads back from JSON."""
    digest = hashlib.sha256()
    for array in chain(_arrays(data.inputs), (data.targets, data.weights, data.groups)):
        digest.update(np.ascontiguousarray(array).tobytes())
    if data.times is not None:
        digest.update(data.times.values.tobytes())
    if (table := data.inputs.table) is not None and not table.layout.is_free.all():
        digest.update(repr((table.layout.directions, table.layout.exposure)).encode())
    identity = {
        "data": digest.hexdigest(),
        "method": options.method,
        "effort": options.effort,
        "time_limit": options.time_limit and float(options.time_limit),
        "max_latency_ms": options.max_latency_ms and float(options.max_latency_ms),
        "augment": json.loads(json.dumps(options.augment)),
        "bounds": None if options.bounds == "auto" else list(options.bounds),
        "device": torch.get_default_device().type,  # each kind has its own random generator
        "config": json.loads(json.dumps(options.config.to_json())),
    }
    if options.network is not None:
        identity["network"] = _weights_digest(options.network)
    if options.classes is not None:
        identity["classes"] = [*map(str, options.classes)]
    if options.teachers:
        settings = [(type(each).__name__, each.get_params()) for each in options.teachers]
        identity["teachers"] = joblib.hash(settings)
    return identity if options.seed is None else identity | {"seed": int(options.seed)}


def _stated(data: TrainingSet) -> dict[str, Any]:
    """Settings that the digest of the data covers. They are saved only for a refusal to name."""
    if data.inputs.table is None:
        return {}
    layout = data.inputs.table.layout
    directions = zip(layout.number_sources, layout.directions, strict=False)
    return {
        "monotone": {name: int(direction) for name, direction in directions if direction},
        "exposure": None if layout.exposure is None else layout.number_sources[layout.exposure],
    }


def _weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256(repr(network).encode())
    for tensor in network.state_dict().values():
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor):
            digest.update(tensor.cpu().double().numpy().tobytes())
    return digest.hexdigest()


def _arrays(inputs: Encoded) -> Iterator[Array]:
    if inputs.table is not None:
        yield from inputs.feeds().values()
        if (terms := inputs.table.layout.terms) and terms.is_pretrained:
            yield terms.axes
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


def _matching(manifest: Path, identity: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """The saved manifest, unless it is that of another fit."""
    try:
        saved: dict[str, Any] = json.loads(manifest.read_bytes())
        version, seed = int(saved["format"]), int(saved["seed"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{manifest} is not a dubito checkpoint. {_REMEDY}") from error
    if version > FORMAT:
        raise InputError(
            f"{manifest} has format {version}, and this version reads up to {FORMAT}. "
            "Upgrade dubito."
        )
    for name, value in (dict.fromkeys(("network", "classes", "teachers")) | identity).items():
        # An earlier version had another digest of the same data, so its stages are checked instead.
        if saved.get(name) != value and (name != "data" or version == FORMAT):
            if name == "data":
                name = next((k for k, v in stated.items() if saved.get(k, v) != v), name)
            cause = _CAUSES.get(name, f"{name} {saved.get(name)}, not {value}")
            raise InputError(
                f"The checkpoint in {manifest.parent} was made with {cause}. {_REMEDY}"
            )
    return saved | {"format": version, "seed": seed}
