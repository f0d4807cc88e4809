"""Fitted image models, kept in the work folder because several runs and suites share each."""

import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from dubito.atomic import write_atomically
from dubito.config import Config
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.estimators import Classifier, load
from dubito.job import Parameters, train
from dubito.progress import Silent
from dubito.runtime.file import load_model, save_model
from dubito.runtime.model import Model
from dubito_bench.harness import provenance
from dubito_bench.harness.executors import surrounding_cluster
from dubito_bench.harness.meter import metered
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.public.images import load_images

_DECISIVE = ("method", "effort", "random_state", "config", "augment", "time_limit", "backbone")
_FIXED_GRAPHS = ("plain", "bayes", "dropout", "ensemble")  # training changes only their weights
_STAND_IN_IMAGES = 128


@dataclass(frozen=True)
class KeptModel:
    """A model, its file, and what its fit took, unless that was resumed or spread over workers."""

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
    augment: str | Sequence[str] = "auto",
) -> KeptModel:
    """The kept model, fitted first if it is absent. A broken fit carries on from its checkpoint.

    Its file is `models/mnist-nas-quick-0.dubito`, or with a `config`, say,
    `models/mnist-nas-quick-0-beta=2.0.dubito`. A model that was fitted elsewhere with the same
    parameters may be saved there, and its cost in a `.json` file of the same name.
    """
    settings = Config.from_json(dict(config)) if config else None
    augment = augment if isinstance(augment, str) else tuple(augment)
    wanted = Classifier(
        method=method, effort=effort, config=settings, augment=augment, random_state=seed
    )
    changes = {**(config or {})} | ({} if augment == "auto" else {"augment": augment})
    stem = "-".join([dataset, method, effort, str(seed), *map(_spelled, sorted(changes.items()))])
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


def model_to_time(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Model:
    """The kept model, or a briefly trained one where the graph is known before training."""
    if fit["method"] not in _FIXED_GRAPHS:
        return load_model(fitted_image_model(workspace, seed=seed, **fit).path)
    config = Config.from_json({**fit.get("config", {}), "epochs": 1})
    stand_in = Classifier(
        method=fit["method"], effort=fit["effort"], config=config, random_state=seed, verbose=False
    )
    X, y = load_images(workspace.data, fit["dataset"], "train")
    return stand_in.fit(X[:_STAND_IN_IMAGES], y[:_STAND_IN_IMAGES])._model


def _spelled(setting: tuple[str, Any]) -> str:
    name, value = setting
    return f"{name}={'+'.join(map(str, value)) if isinstance(value, list | tuple) else value}"


def _fit(wanted: Classifier, workspace: Workspace, dataset: str, path: Path) -> None:
    """As `Classifier.fit`. On a cluster, trials and members go to the other workers."""
    checkpoint, cluster = path.with_suffix(".checkpoint"), surrounding_cluster()
    is_all_here = cluster is None and not any(checkpoint.glob("*.stage"))
    keywords = wanted.get_params(deep=False) | {"checkpoint_dir": checkpoint, "n_jobs": 1}
    origin = {"fit_commit": provenance.commit()}
    with metered() as cost:
        X, y = load_images(workspace.data, dataset, "train", whole=wanted.effort == "paper")
        data = TrainingSet.prepare(X, y, target_type=Labels)
        parameters = Parameters.checked(**keywords)
        model, _ = train(data, parameters, Silent(), started=time.monotonic(), executor=cluster)
    origin["fit_hardware"] = provenance.hardware()
    known = origin | cost if is_all_here else origin
    write_atomically(path.with_suffix(".json"), json.dumps(known).encode())
    save_model(model, path)
    shutil.rmtree(checkpoint)
