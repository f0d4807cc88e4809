"""Fitted image models, kept in the work folder because several runs and suites share each."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from dubito.atomic import write_atomically
from dubito.bench.harness import provenance
from dubito.bench.harness.meter import metered
from dubito.bench.harness.suite import Figures, Workspace
from dubito.bench.public.images import load_images
from dubito.config import Config
from dubito.errors import InputError
from dubito.estimators import Classifier, load

_DECISIVE = ("method", "effort", "random_state", "config", "augment", "time_limit", "backbone")


@dataclass(frozen=True)
class KeptModel:
    """A model, its file, and what its fit took as far as that is known."""

    model: Classifier
    path: Path
    cost: Figures  # fit_minutes, cpu_minutes, peak_mb, fit_commit, fit_hardware


def fitted_image_model(
    workspace: Workspace,
    dataset: str,
    method: str,
    seed: int = 0,
    effort: str = "standard",
    config: Mapping[str, Any] | None = None,
) -> KeptModel:
    """The kept model, fitted first if it is absent. A broken fit carries on from its checkpoint.

    Its file is `models/mnist-nas-quick-0.dubito`, or with a `config`, say,
    `models/mnist-nas-quick-0-beta=2.0.dubito`. A model that was fitted elsewhere with the same
    parameters may be saved there, and its cost in a `.json` file of the same name.
    """
    settings = Config.from_json(dict(config)) if config else None
    wanted = Classifier(method=method, effort=effort, config=settings, random_state=seed)
    changes = (f"{name}={value}".replace(" ", "") for name, value in sorted((config or {}).items()))
    stem = "-".join([dataset, method, effort, str(seed), *changes])
    path = workspace.work / "models" / f"{stem}.dubito"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # a second run waits, and does not fit it again
        if not path.exists():
            _fit(wanted, workspace, dataset, path)
    model, beside = load(path), path.with_suffix(".json")
    for name in _DECISIVE:
        if getattr(model, name) != getattr(wanted, name):
            raise InputError(
                f"{path} was fitted with {name}={getattr(model, name)!r}, not "
                f"{getattr(wanted, name)!r}. Delete it, and it will be fitted."
            )
    assert isinstance(model, Classifier)
    return KeptModel(model, path, json.loads(beside.read_bytes()) if beside.exists() else {})


def _fit(model: Classifier, workspace: Workspace, dataset: str, path: Path) -> None:
    checkpoint = path.with_suffix(".checkpoint")
    is_resumed = any(checkpoint.glob("*.stage"))
    origin = {"fit_commit": provenance.commit()}
    with metered() as cost:
        X, y = load_images(workspace.data, dataset, "train", whole=model.effort == "paper")
        model.set_params(checkpoint_dir=checkpoint, n_jobs=1, verbose=False).fit(X, y)
    origin["fit_hardware"] = provenance.hardware()
    known = origin if is_resumed else origin | cost  # the earlier part of a fit was not timed
    write_atomically(path.with_suffix(".json"), json.dumps(known).encode())
    model.save(path)
    shutil.rmtree(checkpoint)
