"""Fitted models, cached in the work folder because several runs and suites share each."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from dubito import Classifier, Config, load
from dubito.atomic import write_atomically
from dubito_bench.datasets import training_rows
from dubito_bench.results import commit, hardware
from dubito_bench.suite import Figures, Workspace
from dubito_bench.timing import metered

# Training changes only their weights.
_FIXED_GRAPHS = ("plain", "bayes", "dropout", "ensemble", "laplace", "mimo")
_PROXY_ROWS = 128


@dataclass(frozen=True)
class CachedModel:
    """A classifier, its file, and its fit's cost, unless the fit was resumed."""

    estimator: Classifier
    path: Path
    cost: Figures  # fit_minutes, cpu_minutes, peak_mb, fit_commit, fit_hardware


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
    `models/mnist-nas-quick-0-beta=2.0.dubito`.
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
            _fit(wanted, workspace, dataset, path)
    found, cost = load(path), path.with_suffix(".json")
    assert isinstance(found, Classifier)
    return CachedModel(found, path, json.loads(cost.read_bytes()) if cost.exists() else {})


def model_to_time(workspace: Workspace, seed: int, fit: Mapping[str, Any]) -> Classifier:
    """The cached model, or a briefly trained one where the graph is known before training."""
    if fit["method"] not in _FIXED_GRAPHS:
        return cached_model(workspace, seed=seed, **fit).estimator
    config = Config.from_json({**fit.get("config", {}), "epochs": 1})
    proxy = Classifier(
        method=fit["method"], effort=fit["effort"], config=config, random_state=seed, verbose=False
    )
    X, y = training_rows(workspace.data, fit["dataset"])
    return proxy.fit(X[:_PROXY_ROWS], y[:_PROXY_ROWS])


def _suffix(setting: tuple[str, Any]) -> str:
    name, value = setting
    return f"{name}={'+'.join(map(str, value)) if isinstance(value, list | tuple) else value}"


def _fit(estimator: Classifier, workspace: Workspace, dataset: str, path: Path) -> None:
    checkpoint = path.with_suffix(".checkpoint")
    is_measurable = not checkpoint.exists()
    estimator.set_params(checkpoint_dir=checkpoint, n_jobs=1, verbose=False)
    with metered() as cost:
        X, y = training_rows(workspace.data, dataset, full=estimator.effort == "paper")
        estimator.fit(X, y)
    known = {"fit_commit": commit(), "fit_hardware": hardware()} | (cost if is_measurable else {})
    write_atomically(path.with_suffix(".json"), json.dumps(known).encode())
    estimator.save(path)
    shutil.rmtree(checkpoint)
