"""Fitted models, cached in the work folder because several runs and suites share each."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock
from scipy.special import softmax
from sklearn.base import clone

from dubito import Classifier, Config, InputError, load
from dubito.arrays import Array
from dubito.atomic import write_atomically
from dubito.runtime.model import Model
from dubito.sessions import open_session
from dubito_bench import internals
from dubito_bench.datasets import training_rows
from dubito_bench.executors import subtask_executor
from dubito_bench.results import commit, hardware
from dubito_bench.suite import Figures, Workspace
from dubito_bench.timing import Contender, metered

_IDENTITY = ("method", "effort", "random_state", "config", "augment", "time_limit", "backbone")
# Training changes only their weights.
_FIXED_GRAPHS = ("plain", "bayes", "dropout", "ensemble", "laplace", "mimo")
_PROXY_ROWS = 128


@dataclass(frozen=True)
class CachedModel:
    """A classifier, its file, and its fit's cost, unless the fit was resumed or distributed."""

    estimator: Classifier
    path: Path
    cost: Figures  # fit_minutes, cpu_minutes, peak_mb, fit_commit, fit_hardware

    @property
    def model(self) -> Model:
        return internals.model_of(self.estimator)


def cached_model(
    workspace: Workspace,
    dataset: str,
    method: str,
    seed: int = 0,
    effort: str = "standard",
    config: Mapping[str, Any] | None = None,
    augment: str | Sequence[str] = "auto",
) -> CachedModel:
    """The cached model, fitted first if it is absent. An interrupted fit resumes.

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
    stem = "-".join([dataset, method, effort, str(seed), *map(_suffix, sorted(changes.items()))])
    path = workspace.work / "models" / f"{stem}.dubito"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # a second run waits, and does not fit it again
        if not path.exists():
            _fit(clone(wanted), workspace, dataset, path)
    found, cost = load(path), path.with_suffix(".json")
    for name in _IDENTITY:
        if getattr(found, name) != getattr(wanted, name):
            raise InputError(
                f"{path} was fitted with {name}={getattr(found, name)!r}, not "
                f"{getattr(wanted, name)!r}. Delete it, and it will be fitted."
            )
    assert isinstance(found, Classifier)
    return CachedModel(found, path, json.loads(cost.read_bytes()) if cost.exists() else {})


def model_to_time(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Model:
    """The cached model, or a briefly trained one where the graph is known before training."""
    if fit["method"] not in _FIXED_GRAPHS:
        return cached_model(workspace, seed=seed, **fit).model
    config = Config.from_json({**fit.get("config", {}), "epochs": 1})
    proxy = Classifier(
        method=fit["method"], effort=fit["effort"], config=config, random_state=seed, verbose=False
    )
    X, y = training_rows(workspace.data, fit["dataset"])
    return internals.model_of(proxy.fit(X[:_PROXY_ROWS], y[:_PROXY_ROWS]))


def as_separate_graphs(ensemble: Model, images: Array) -> Contender:
    """Mean probabilities from a session for each member, which may beat one grouped graph."""
    feeds = ensemble.schema.read(images)[0].feeds()
    sessions = [open_session(graph) for graph in internals.member_graphs(ensemble)]
    return lambda: softmax([s.run(None, feeds)[0] for s in sessions], axis=-1).mean(0)


def _suffix(setting: tuple[str, Any]) -> str:
    name, value = setting
    return f"{name}={'+'.join(map(str, value)) if isinstance(value, list | tuple) else value}"


def _fit(estimator: Classifier, workspace: Workspace, dataset: str, path: Path) -> None:
    """On a cluster, trials and ensemble members go to the other workers."""
    checkpoint, cluster = path.with_suffix(".checkpoint"), subtask_executor()
    is_measurable = cluster is None and not checkpoint.exists()
    estimator.set_params(checkpoint_dir=checkpoint, n_jobs=1, verbose=False)
    origin = {"fit_commit": commit()}
    with metered() as cost:
        X, y = training_rows(workspace.data, dataset, full=estimator.effort == "paper")
        if cluster is None:
            estimator.fit(X, y)
        else:
            internals.fit_with_executor(estimator, X, y, cluster)
    origin["fit_hardware"] = hardware()
    known = origin | cost if is_measurable else origin
    write_atomically(path.with_suffix(".json"), json.dumps(known).encode())
    estimator.save(path)
    shutil.rmtree(checkpoint)
