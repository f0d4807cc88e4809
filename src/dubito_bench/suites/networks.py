"""`wrap` on the models that people have: its cost, its export, and its promises."""

import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from onnx import parser
from scipy import stats
from torch import Tensor, nn

import dubito
from dubito.arrays import Array
from dubito.data.loaders import seeded
from dubito.methods import wrap as wrapping
from dubito.methods.wrap.trunk import Inside, Trunk
from dubito.nn.adapter import Adapter
from dubito.nn.freezing import exported
from dubito.progress import Silent
from dubito.runtime.network import joined
from dubito.sessions import open_session
from dubito.tracing import ROWS, Graph, declared, tensor_type
from dubito_bench.datasets import load_images
from dubito_bench.internals import model_of
from dubito_bench.report import means_table, paragraphs
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace
from dubito_bench.table_scores import is_covered
from dubito_bench.timing import interleaved, metered

_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_RESNET = "microsoft/resnet-50"
_LONGEST_REVIEW = 40  # words
_BATCH, _DRAWS, _STEPS = 16, 20, 150

_ABOUT = """
Processor seconds on one thread. *Allowed* is 1.5 passes of the module over the same rows, in
batches of 16, plus one `torch.onnx.export`. *Gap* is the most that a probability of the export
differs from PyTorch's, at three lengths. A *ratio* is the export's time over the bare model's in
ONNX Runtime. The promises are 0.9 and 0.05, as means over 20 draws of the rows that calibrate.
No ImageNet label is at hand, so ResNet-50 sees CIFAR-10, under labels drawn from its own softmax.
"""


@dataclass(frozen=True)
class Case:
    """A trained module, and rows that it has not seen. The first `wrapped` of them calibrate."""

    module: nn.Module
    rows: Callable[[slice], Any]
    y: Array | None  # None to draw them from its softmax
    count: int
    wrapped: int
    options: dict[str, Any] = field(default_factory=dict)


class Recurrent(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(tokens, 64), nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, 2)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        states = self.lstm(self.embed(input_ids))[0] * attention_mask[..., None]
        return self.head(states.sum(1) / attention_mask.sum(1, keepdim=True))


class TwoInputs(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        maps = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
        self.maps = nn.Sequential(*maps, nn.Flatten())
        self.head = nn.Sequential(nn.Linear(802, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, image: Tensor, readings: Tensor) -> Any:
        return self.head(torch.cat([self.maps(image), readings], dim=1))


def _text(folder: Path, is_recurrent: bool) -> Case:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    reviews = pd.read_csv(folder / "tables" / "food-reviews.csv.gz").sample(frac=1, random_state=0)
    reviews = reviews[reviews["review"].str.count(r"\S+") <= _LONGEST_REVIEW]
    texts, is_great = reviews["review"].tolist(), (reviews["score"] == "great").to_numpy()
    tokenizer, count = AutoTokenizer.from_pretrained(_DISTILBERT), 800
    if is_recurrent:
        batch = tokenizer(texts[count:], padding=True, return_tensors="pt")
        inputs = batch["input_ids"], batch["attention_mask"]
        module, y = _trained(Recurrent(len(tokenizer)), inputs, is_great[count:]), is_great
    else:
        module = AutoModelForSequenceClassification.from_pretrained(_DISTILBERT)
        y = np.where(is_great, "POSITIVE", "NEGATIVE")
    return Case(module, texts.__getitem__, y, count, 300, {"tokenizer": tokenizer})


def _resnet(folder: Path) -> Case:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    images, _ = load_images(folder, "cifar10", "test")
    module = AutoModelForImageClassification.from_pretrained(_RESNET)
    options = {"processor": AutoImageProcessor.from_pretrained(_RESNET)}
    return Case(module, images.__getitem__, None, 260, 130, options)


def _two_inputs(folder: Path) -> Case:
    """A digit, and two noisy readings of it."""
    pixels, y = (part[:8000] for part in load_images(folder, "mnist", "train"))
    X = (
        torch.tensor(pixels[:, None] / 255).float(),
        torch.tensor(y)[:, None] / 5 + torch.randn(8000, 2),
    )
    module = _trained(TwoInputs(), [part[3000:] for part in X], y[3000:])
    return Case(module, lambda rows: tuple(part[rows] for part in X), y, 3000, 1000)


_CASES: dict[str, tuple[Callable[[Path], Case], str]] = {
    "distilbert": (partial(_text, is_recurrent=False), "food-reviews"),
    "resnet-50": (_resnet, "cifar10"),
    "lstm": (partial(_text, is_recurrent=True), "food-reviews"),
    "two-inputs": (_two_inputs, "mnist"),
}


def _trained(module: nn.Module, inputs: Any, y: Array) -> nn.Module:
    optimiser, labels = torch.optim.Adam(module.parameters(), 3e-3, fused=True), torch.tensor(y)
    for rows in torch.randint(len(y), (_STEPS, 2 * _BATCH)):
        optimiser.zero_grad()
        logits = module(*(part[rows] for part in inputs))
        nn.functional.cross_entropy(logits, labels[rows].long()).backward()
        optimiser.step()
    return module.eval()


def measured(workspace: Workspace, seed: int, name: str) -> Figures:
    """One model, from its stock form to a served file."""
    with seeded(seed), warnings.catch_warnings(action="ignore", category=UserWarning):
        case = _CASES[name][0](workspace.data)
        with torch.no_grad():
            return _measured(case, workspace.work / f"{name}.onnx", np.random.default_rng(seed))


def _measured(case: Case, path: Path, rng: np.random.Generator) -> Figures:
    exported(nn.Linear(1, 1), {"x": torch.ones(2, 1)}, ["y"])  # its imports count for neither side
    batches = [
        _as_tensors(case, slice(i, min(i + _BATCH, case.wrapped)))
        for i in range(0, case.wrapped, _BATCH)
    ]
    module, began = Adapter.of(case.module, list(batches[0])), time.process_time()
    logits = torch.cat([module(*batch.values()) for batch in batches])
    figures, first = {"pass_seconds": time.process_time() - began}, batches[0]
    y = _drawn(logits.numpy(), rng) if case.y is None else case.y[: case.wrapped]
    del batches

    X = case.rows(slice(case.wrapped))
    passed, passes = wrapping._passed, list[Any]()

    def spy(trunk: Trunk, *others: Any) -> Inside:
        passes.append((trunk, passed(trunk, *others)))
        return cast(Inside, passes[-1][1])

    with patch.object(wrapping, "_passed", spy), metered() as cost:
        model: Any = dubito.wrap(case.module, X, y, random_state=0, n_jobs=1, **case.options)
    figures |= {"wrap_seconds": 60 * cost["cpu_minutes"], "peak_mb": cost["peak_mb"]}
    schema, (trunk, seen) = model_of(model).schema, passes.pop()
    rest = passed(trunk, schema.read(case.rows(slice(case.wrapped, case.count)))[0], Silent(), "")
    figures |= _promises(trunk, Inside(*joined([tuple(seen), tuple(rest)])), case, rng)
    del trunk

    axes, began = schema.blank().axes, time.process_time()  # type: ignore[union-attr]
    bare = exported(module, {k: x[:3] for k, x in first.items()}, ["logits"], axes)
    figures["export_seconds"] = time.process_time() - began
    figures["allowed_seconds"] = 1.5 * figures["pass_seconds"] + figures["export_seconds"]

    model.export_onnx(path)
    sessions = {
        "ours": open_session(path.read_bytes()),
        "bare": open_session(bare.SerializeToString()),
    }
    path.unlink()

    def served(name: str, batch: dict[str, Tensor], *outputs: str) -> Any:
        return sessions[name].run(outputs or None, {k: x.numpy() for k, x in batch.items()})

    for rows in (1, 8):
        batch = {key: x[:rows] for key, x in first.items()}
        calls = {name: partial(served, name, batch) for name in sessions}
        times = interleaved(calls, rounds=3 if rows > 1 else 7, clock=time.process_time)
        figures[f"ratio_of_{rows}"] = float(np.median(times["ours"] / times["bare"]))

    in_torch, gaps, same = model.to_torch(), [], []
    for share in (0.5, 1.0, 1.5):
        batch = {
            key: _resized(x[:2], own, share)
            for (key, x), own in zip(first.items(), axes, strict=True)
        }
        (found,) = served("ours", batch, "probabilities")
        gaps.append(abs(found - in_torch(*batch.values()).exp().numpy()).max())
        same.append(found.argmax(1) == module(*batch.values()).argmax(1).numpy())
    return figures | {"gap": max(gaps), "own_labels": min(figures["own_labels"], np.mean(same))}


def _as_tensors(case: Case, rows: slice) -> dict[str, Tensor]:
    X = case.rows(rows)
    if tokenizer := case.options.get("tokenizer"):
        return dict(tokenizer(X, padding=True, return_tensors="pt", return_token_type_ids=False))
    if processor := case.options.get("processor"):
        return dict(processor(list(X), return_tensors="pt"))
    return dict(zip(("image", "readings"), X, strict=True))


def _resized(x: Tensor, axes: tuple[str, ...], share: float) -> Tensor:
    for axis in (axis for axis, name in enumerate(axes, start=1) if name):
        x = x.index_select(axis, torch.arange(int(share * x.shape[axis])) % x.shape[axis])
    return x


def _drawn(logits: Array, rng: np.random.Generator) -> Array:
    return np.asarray((logits + rng.gumbel(size=logits.shape)).argmax(1))


def _promises(trunk: Trunk, pool: Inside, case: Case, rng: np.random.Generator) -> Figures:
    """Each draw wraps other rows of the pool, and is judged on the rest."""
    X, replay = (
        np.hstack([pool.outputs, pool.last, *pool.blocks, *pool.misses]),
        _Replay(trunk, pool),
    )
    y = _drawn(pool.outputs, rng) if case.y is None else np.unique(case.y, return_inverse=True)[1]
    stand_in = parser.parse_model(f"g (float[N, {X.shape[1]}] x) => (float[N, M] x) {{}}")
    draws = []
    with patch.object(wrapping, "_trunk", lambda data, options: (replay, data)):
        for seed in range(_DRAWS):
            own, others = np.split(rng.permutation(len(X)), [case.wrapped])
            answers = dubito.wrap(stand_in, X[own], y[own], random_state=seed).assess(X[others])
            draws.append(
                {
                    "coverage": is_covered(answers, y[others]).mean(),
                    "false_alarms": np.mean(answers["decision"] == "unfamiliar"),
                    "own_labels": np.mean(answers["prediction"] == pool.outputs[others].argmax(1)),
                    "epistemic": answers["epistemic"].mean(),
                }
            )
    table = pd.DataFrame(draws)
    errors = {f"{name}_error": stats.sem(table[name]) for name in ("coverage", "false_alarms")}
    return {**table.mean(), **errors, "most_false_alarms": table["false_alarms"].max()}


class _Replay:
    """Stands in for a `Trunk`. Its rows are what that gave, so no draw runs the network again."""

    def __init__(self, trunk: Trunk, pool: Inside) -> None:
        self.anatomy, self.width, self.has_last_layer = trunk.anatomy, trunk.width, True
        parts, self.blocks = (pool.outputs, pool.last, *pool.blocks, *pool.misses), len(pool.blocks)
        self.ends = [0, *accumulate(part.shape[1] for part in parts)]

    def __call__(self, rows: Any) -> Inside:
        return self._inside(rows.feeds()["inputs"])

    def graph(self, results: Callable[[Inside], dict[str, Any]]) -> bytes:
        graph = Graph()
        rows = declared(graph, "inputs", np.float32, self.ends[-1])
        for name, value in results(self._inside(rows)).items():
            shape = ["row" if n == ROWS else n for n in value.shape]
            graph.output(name, value.name, shape, tensor_type(value.dtype))
        return graph.serialise()

    def _inside(self, rows: Any) -> Inside:
        outputs, last, *others = (rows[:, start:end] for start, end in pairwise(self.ends))
        return Inside(outputs, last, tuple(others[: self.blocks]), tuple(others[self.blocks :]))


def _runs(schedule: Schedule) -> Iterator[Run]:
    for name, (_, data) in _CASES.items():
        yield Run(measured, {"model": name}, 0, {"name": name}, (data,), 2.5, alone=True)


def _report(results: Results) -> str:
    models = results.by("model", _CASES)
    costs = ("wrap_seconds", "allowed_seconds", "pass_seconds", "export_seconds", "peak_mb")
    promises = ("coverage", "coverage_error", "false_alarms", "false_alarms_error")
    return paragraphs(
        _ABOUT,
        means_table(models, costs, 1),
        means_table(models, ("gap",), 7),
        means_table(models, ("own_labels", "ratio_of_1", "ratio_of_8")),
        means_table(models, (*promises, "most_false_alarms", "epistemic")),
    )


SUITE = Suite(title="Wrapping your own network", runs=_runs, report=_report)
