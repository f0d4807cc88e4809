"""What answering costs: beside a bare network, beside CatBoost, and beside Python's own start.

Each function times its contenders by turns, and gives `ratio` and their times, with quartiles.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

from dubito.arrays import Array, Floats
from dubito.data.encoded import EncodedTable
from dubito.data.targets import Labels
from dubito.estimators import Classifier, Regressor
from dubito.fitting.freezing.network import bare_graph
from dubito.fitting.modalities import modality_of
from dubito.nn.embedding import TableEmbedding
from dubito.nn.likelihoods import Categorical, Gaussian
from dubito.nn.networks import Network
from dubito.nn.table_networks import build_table_network
from dubito.runtime.model import Model
from dubito.runtime.passes import passes
from dubito.sessions import open_session, threads
from dubito_bench.public.tables import Split
from dubito_bench.timing import Clock, Contender, interleaved

_MOST_BATCHES = 1000  # different ones in turn, since pandas caches the columns of a frame
_COMMAND_ROWS = 10
_NO_BYTECODE = "PYTHONDONTWRITEBYTECODE"


def assess_over_bare(
    estimator: Classifier | Regressor,
    X: Any,
    batch: int,
    *,
    rounds: int = 25,
    clock: Clock = time.perf_counter,
) -> dict[str, float]:
    """`assess`, over the same network with one draw, one depth and no novelty.

    The bare network is a session of ONNX Runtime that gives raw outputs, with no softmax and no
    frame. It too has to read the rows, and it keeps a table's folds. The steps between the two
    are timed as a profile: `graph` adds draws, depths and features, and `predict` their mixture.
    """
    model = estimator._current()
    session = open_session(bare_graph(_network_like(model), torch.Generator().manual_seed(0)))
    ports = [port.name for port in session.get_inputs()]

    def bare(rows: Any) -> object:
        feeds = model.schema.read(rows)[0].feeds()
        return session.run(None, {port: feeds[port] for port in ports})

    answers: dict[str, Callable[[Any], object]] = {
        "bare": bare,
        "graph": partial(_graph_outputs, model),
        "predict": estimator.predict,
        "assess": estimator.assess,
    }
    contenders = {name: _on_batches(answer, X, batch) for name, answer in answers.items()}
    return interleaved(contenders, rounds=rounds, clock=clock).figures("assess", over="bare")


def fit_catboost(split: Split, seed: int = 0) -> Any:
    """With its defaults, and text columns as categories."""
    from catboost import CatBoostClassifier

    peer = CatBoostClassifier(
        random_seed=seed, thread_count=threads() or -1, verbose=False, allow_writing_files=False
    )
    return peer.fit(_without_text_gaps(split.X_train), split.y_train, _text(split.X_train))


def proba_over_catboost(
    estimator: Classifier,
    peer: Any,
    split: Split,
    batch: int,
    *,
    rounds: int = 15,
    clock: Clock = time.perf_counter,
) -> dict[str, float]:
    """`predict_proba` on a raw frame, over CatBoost's, and the quality of both on all test rows.

    CatBoost refuses a gap in a category. Those are filled for it before the clock starts. As a
    profile, `encoding` stops once the rows are read, and `graph` once the network has run.
    """
    sides: dict[str, tuple[Callable[[Any], Floats], pd.DataFrame, Array]] = {
        "dubito": (estimator.predict_proba, split.X_test, estimator.classes_),
        "catboost": (
            partial(peer.predict_proba, thread_count=threads() or -1),
            _without_text_gaps(split.X_test),
            peer.classes_,
        ),
    }
    contenders = {name: _on_batches(proba, X, batch) for name, (proba, X, _) in sides.items()}
    model = estimator._current()
    contenders["encoding"] = _on_batches(model.schema.read, split.X_test, batch)
    contenders["graph"] = _on_batches(partial(_graph_outputs, model), split.X_test, batch)
    figures = interleaved(contenders, rounds=rounds, clock=clock).figures("dubito", over="catboost")
    for name, (proba, X, classes) in sides.items():
        scores = _quality(split.y_test, proba(X), classes)
        figures |= {f"{name}_{score}": value for score, value in scores.items()}
    return figures


def command_over_imports(
    model_file: Path, table: pd.DataFrame, *, rounds: int = 15, clock: Clock = time.perf_counter
) -> dict[str, float]:
    """A process of `dubito predict` on ten rows, over one that imports pandas and onnxruntime."""
    # An installed package has its bytecode. In a checkout, the untimed first call writes it.
    environment = {name: value for name, value in os.environ.items() if name != _NO_BYTECODE}
    run = partial(subprocess.run, check=True, capture_output=True, env=environment)
    with tempfile.TemporaryDirectory() as folder:
        table.head(_COMMAND_ROWS).to_csv(rows := Path(folder, "rows.csv"), index=False)
        contenders = {
            "predict": partial(run, [sys.executable, "-m", "dubito", "predict", model_file, rows]),
            "imports": partial(run, [sys.executable, "-c", "import pandas, onnxruntime"]),
        }
        timings = interleaved(contenders, rounds=rounds, clock=clock)
    return timings.figures("predict", over="imports")


def _on_batches(answer: Callable[[Any], object], X: Any, batch: int) -> Contender:
    if len(X) < batch:
        raise ValueError(f"A batch of {batch:,} needs more than {len(X):,} rows.")
    starts = range(0, len(X) - batch + 1, batch)[:_MOST_BATCHES]
    batches = cycle([X[start : start + batch].copy() for start in starts])
    return lambda: answer(next(batches))


def _graph_outputs(model: Model, rows: Any) -> None:
    """A chunk's mixture is worked out only when it is asked for."""
    for _ in passes(model.network, model.task, model.schema.read(rows)[0]):
        pass


def _network_like(model: Model) -> Network:
    """Of the model's shape. Its weights are fresh, which changes no time."""
    blank, generator = model.schema.blank(), torch.Generator().manual_seed(0)
    likelihood = Categorical(model.task.outputs) if isinstance(model.target, Labels) else Gaussian()
    if not isinstance(blank, EncodedTable):
        return modality_of(blank).network(model.architecture, likelihood, generator).eval()
    embedding = TableEmbedding(blank, bins=0)
    for name, _ in list(embedding.named_buffers()):
        setattr(embedding, name, torch.tensor(model.network.parameters[f"embedding.{name}"]))
    embedding.plain_width += len(embedding.gappy)
    embedding.plain_groups += len(embedding.gappy)
    embedding.width, embedding.n_groups = len(embedding.groups), len(embedding.plain_group_of)
    return build_table_network(model.architecture, embedding, likelihood, generator).eval()


def _quality(y: pd.Series, probabilities: Floats, classes: Array) -> dict[str, float]:
    """Of two classes."""
    return {
        "nll": float(log_loss(y, probabilities, labels=classes)),
        "accuracy": float(accuracy_score(y, np.asarray(classes)[probabilities.argmax(axis=1)])),
        "auroc": float(roc_auc_score(y == classes[1], probabilities[:, 1])),
    }


def _text(X: pd.DataFrame) -> list[Any]:
    return list(X.select_dtypes(exclude="number"))


def _without_text_gaps(X: pd.DataFrame) -> pd.DataFrame:
    return X.fillna(dict.fromkeys(_text(X), "missing"))
