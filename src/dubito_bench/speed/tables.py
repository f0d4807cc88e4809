"""Answering from a raw table: against CatBoost, and as a whole process."""

from pathlib import Path
from typing import Any

from dubito.config import Config
from dubito.estimators import Classifier, load
from dubito_bench import serving
from dubito_bench.harness.suite import Figures, Workspace
from dubito_bench.public.tables import Split, load_split


def against_catboost(
    workspace: Workspace, seed: int, dataset: str, members: int | None = None
) -> Figures:
    """For one row, and for all the test rows."""
    split = load_split(workspace.data, dataset, 0)
    model = load(_kept(workspace, seed, dataset, split, members))
    peer = _kept_peer(workspace, seed, dataset, split)
    assert isinstance(model, Classifier)
    figures: Figures = {"rows": len(split.X_test)}
    for name, batch in (("one", 1), ("all", len(split.X_test))):
        timed = serving.proba_over_catboost(model, peer, split, batch)
        figures |= {f"{name}_{figure}": value for figure, value in timed.items()}
    return figures


def whole_process(workspace: Workspace, seed: int, dataset: str) -> Figures:
    split = load_split(workspace.data, dataset, 0)
    return serving.command_over_imports(_kept(workspace, seed, dataset, split), split.X_test)


def overhead(workspace: Workspace, seed: int, dataset: str, batch: int) -> Figures:
    split = load_split(workspace.data, dataset, 0)
    model = load(_kept(workspace, seed, dataset, split))
    return serving.assess_over_bare(model, split.X_test, batch)


def _kept(
    workspace: Workspace, seed: int, dataset: str, split: Split, members: int | None = None
) -> Path:
    change = f"-members={members}" if members else ""
    path = workspace.work / "models" / f"{dataset}-auto-standard-{seed}{change}.dubito"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model = Classifier(config=Config(members=members), random_state=seed, verbose=False)
        model.fit(split.X_train, split.y_train).save(path)
    return path


def _kept_peer(workspace: Workspace, seed: int, dataset: str, split: Split) -> Any:
    from catboost import CatBoostClassifier

    path = workspace.work / "models" / f"{dataset}-catboost-{seed}.cbm"
    if not path.exists():
        serving.fit_catboost(split, seed).save_model(path)
    return CatBoostClassifier().load_model(path)
