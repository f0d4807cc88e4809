"""Networks trained in plain PyTorch, then wrapped or adapted, beside what their owner could do."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

import dubito
from dubito import metrics
from dubito.freezing.exporting import exported
from dubito.sessions import open_session
from dubito_bench.internals import Estimator, model_of
from dubito_bench.own_networks import SUBJECTS, Parts, Rows, trained
from dubito_bench.report import NOT_RUN, against_aim, cell, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace, prefixed
from dubito_bench.timing import interleaved, metered

_MEMBERS, _TIMED_ROWS, _EXPORTED_ROWS = 5, 32, (1, 2, 32, 257)
_CHUNK = 500


def wrapped(workspace: Workspace, seed: int, subject: str) -> Figures:
    parts, (network,) = _networks(workspace, subject, seed, count=1)
    with metered() as cost:
        estimator = dubito.wrap(network, *parts.unseen, random_state=seed, verbose=False)
    return (
        _ours(estimator, parts, rivals={"module": network})
        | prefixed("module", _theirs([network], parts))
        | prefixed("scaled", _theirs([network], parts, calibrate_on=parts.unseen))
        | cost
    )


def adapted(workspace: Workspace, seed: int, subject: str) -> Figures:
    parts, networks = _networks(workspace, subject, seed, count=_MEMBERS)
    with metered() as cost:
        estimator = _fitted("auto", networks[0], parts.unseen, seed)
    return (
        _ours(estimator, parts, rivals={"ensemble": _Ensemble(networks)})
        | prefixed("module", _theirs(networks[:1], parts))
        | prefixed("ensemble", _theirs(networks, parts))
        | {"architecture": estimator.architecture_.summary()}
        | cost
    )


def pruned(workspace: Workspace, seed: int, subject: str) -> Figures:
    """The usual network shows that half of the deep one's blocks would have done."""
    parts, (usual,) = _networks(workspace, subject, seed, count=1)
    deep = trained(workspace, subject, 2 * SUBJECTS[subject].blocks, seed, parts.train)
    with metered() as cost:
        estimator = _fitted("dun", deep, parts.unseen, seed)
    blocks = len(model_of(estimator).record.depth_posterior) - 1
    return (
        _ours(estimator, parts, rivals={"module": deep})
        | prefixed("module", _theirs([deep], parts))
        | prefixed("half", _theirs([usual], parts))
        | {"blocks": blocks, "kept": estimator.architecture_.depth}
        | cost
    )


def _networks(
    workspace: Workspace, name: str, seed: int, count: int
) -> tuple[Parts, list[nn.Module]]:
    parts, seeds = SUBJECTS[name].read(workspace.data), range(seed, seed + count)
    return parts, [trained(workspace, name, SUBJECTS[name].blocks, s, parts.train) for s in seeds]


def _fitted(method: str, network: nn.Module, rows: Rows, seed: int) -> Estimator:
    kind = dubito.Regressor if rows.y.is_floating_point() else dubito.Classifier
    return kind(method=method, network=network, random_state=seed, verbose=False).fit(*rows)


class _Ensemble(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self])


@torch.no_grad()
def _theirs(
    networks: Sequence[nn.Module], parts: Parts, calibrate_on: Rows | None = None
) -> Figures:
    """Plain PyTorch. Novelty is the entropy of the mean probabilities, or the spread of the means.

    A regressor's noise is that of its training rows. With `calibrate_on`, that or the temperature
    is fitted there.
    """

    def outputs(x: Tensor) -> Tensor:  # [member, row, output]
        return torch.cat([_Ensemble(networks)(part) for part in x.split(_CHUNK)], dim=1)

    y, tested, foreign = parts.test.y, outputs(parts.test.x), outputs(parts.foreign)
    if y.is_floating_point():
        rows = calibrate_on or parts.train
        std = (outputs(rows.x)[..., 0] - rows.y).square().mean().sqrt()
        log_likelihood = Normal(tested[..., 0], std).log_prob(y).logsumexp(0) - np.log(len(tested))
        spreads = (each[..., 0].std(0, correction=0) for each in (tested, foreign))
        return {
            "nll": -float(log_likelihood.mean()),
            "rmse": metrics.rmse(y, tested[..., 0].mean(0)),
            "ood_auroc": metrics.ood_auroc(*spreads),
        }
    temperature = 1.0
    if calibrate_on is not None:
        logits, labels = outputs(calibrate_on.x), calibrate_on.y
        temperature = minimize_scalar(
            lambda t: metrics.nll(labels, (logits / t).softmax(2).mean(0)), bounds=(0.1, 10)
        ).x
    tested, foreign = ((each / temperature).softmax(2).mean(0) for each in (tested, foreign))
    return {
        "nll": metrics.nll(y, tested),
        "accuracy": metrics.accuracy(y, tested),
        "ood_auroc": metrics.ood_auroc(*(Categorical(p).entropy() for p in (tested, foreign))),
    }


def _ours(estimator: Estimator, parts: Parts, rivals: dict[str, nn.Module]) -> Figures:
    """Its scores, and how its export compares with it and with a rival's in ONNX Runtime."""
    model, x = model_of(estimator), parts.test.x.numpy()
    scores = model.evaluate(x, parts.test.y.numpy(), ood=parts.foreign.numpy())
    names = ("nll", "accuracy", "rmse", "coverage", "ood_auroc", "unfamiliar", "ood_unfamiliar")
    with tempfile.TemporaryDirectory() as folder:
        estimator.export_onnx(path := Path(folder, "model.onnx"))
        export = open_session(path.read_bytes())
    port = "prediction" if "rmse" in scores else "probabilities"
    gaps = (
        export.run([port], {"inputs": x[:rows]})[0].reshape(rows, -1) - model.expectations(x[:rows])
        for rows in _EXPORTED_ROWS
    )
    ((rival, module),), feeds = rivals.items(), {"inputs": x[:_TIMED_ROWS]}
    graph = exported(module.eval(), {"inputs": parts.test.x[:3]}, ["outputs"]).SerializeToString()
    sessions = {rival: open_session(graph), "network": open_session(model.network.graph)}
    contenders = {
        n: partial(s.run, None, feeds) for n, s in (sessions | {"export": export}).items()
    }
    timings = interleaved(contenders, clock=time.process_time)
    return (
        {name: scores[name] for name in names if name in scores}
        | {"export_gap": max(float(np.abs(gap).max()) for gap in gaps)}
        | {f"{name}_ms": timings.milliseconds(name).median for name in contenders}
        | {f"{name}_ratio": timings.ratio(name, rival).median for name in ("network", "export")}
    )


def _runs(schedule: Schedule) -> Iterator[Run]:
    for method, measure, minutes in (
        ("wrap", wrapped, 2),
        ("auto", adapted, 7),
        ("dun", pruned, 5),
    ):
        for name, subject in SUBJECTS.items():
            labels, cost = (
                {"method": method, "network": name},
                minutes / (1 if name == "resnet" else 6),
            )
            yield Run(measure, labels, 0, {"subject": name}, subject.needs, cost, alone=True)


def _gap(ours: str, theirs: str) -> Callable[[Results], float]:
    return lambda run: run.mean(ours) - run.mean(theirs)


def _accuracy_lost(run: Results) -> float:
    """For a regressor, the share by which the RMSE grew."""
    if run.has("rmse"):
        return run.mean("rmse") / run.mean("module_rmse") - 1
    return run.mean("module_accuracy") - run.mean("accuracy")


def _speed_up(run: Results) -> float:
    return 1 / run.mean("export_ratio")


def _share_pruned(run: Results) -> float:
    return 1 - run.mean("kept") / run.mean("blocks")


def _excess_coverage(run: Results) -> float:
    return run.mean("coverage") - max(0.94, run.mean("accuracy") if run.has("accuracy") else 0)


# The method, what is measured, how, and the least and the most that it should be.
_AIMS: list[tuple[str, str, Callable[[Results], float], float | None, float | None]] = [
    ("wrap", "NLL less that of temperature scaling", _gap("nll", "scaled_nll"), None, 0),
    ("wrap", "coverage at 0.9", lambda run: run.mean("coverage"), 0.88, None),
    ("wrap", "coverage less 0.94, or less the accuracy if higher", _excess_coverage, None, 0),
    ("wrap", "export's time over the module's", lambda run: run.mean("export_ratio"), None, 1.3),
    ("auto", "NLL less the module's", _gap("nll", "module_nll"), None, 0),
    ("auto", "accuracy lost", _accuracy_lost, None, 0.005),
    ("auto", "AUROC less the module's", _gap("ood_auroc", "module_ood_auroc"), 0.05, None),
    ("auto", "AUROC less the ensemble's", _gap("ood_auroc", "ensemble_ood_auroc"), 0, None),
    ("auto", "ensemble's time over the export's", _speed_up, 4, None),
    ("dun", "share of blocks pruned", _share_pruned, 0.333, None),
    ("dun", "accuracy lost", _accuracy_lost, None, 0.005),
    ("", "largest gap of an export", lambda runs: max(runs.values("export_gap")), None, 1e-4),
]


def _aims(results: Results) -> str:
    def verdicts(
        method: str,
        what: str,
        measure: Callable[[Results], float],
        least: float | None,
        most: float | None,
    ) -> list[str]:
        chosen = results.where(method=method) if method else results
        groups = chosen.by("network", SUBJECTS).values()
        judged = [against_aim(partial(measure, group), least, most) for group in groups]
        shown = (value if met in ("met", NOT_RUN) else f"{value} {met}" for _, met, value in judged)
        return [f"`{method}`: {what}" if method else what, judged[0][0], *shown]

    return table(["", "aim", *SUBJECTS], (verdicts(*aim) for aim in _AIMS), text_columns=2)


def _report(results: Results) -> str:
    def scores(name: str, method: str, prefix: str, label: str) -> list[str]:
        run = results.where(network=name, method=method)
        quality = "rmse" if run.has("rmse") else "accuracy"
        cells = [cell(run, prefix + figure, 4) for figure in ("nll", quality, "ood_auroc")]
        timed = (f"{prefix}ms",) * 2 if prefix else ("network_ms", "export_ms")
        return [name, label, *cells, *(cell(run, t) if run.has(t) else "" for t in timed)]

    contenders = [
        ("wrap", "module_", "the module"),
        ("wrap", "scaled_", "temperature scaling"),
        ("wrap", "", "`wrap`"),
        ("auto", "", "`auto`"),
        ("auto", "ensemble_", "five modules"),
        ("dun", "module_", "twice as deep"),
        ("dun", "", "`dun` on that"),
    ]
    header = ["network", "", "NLL", "accuracy or RMSE", "AUROC", "network, ms", "export, ms"]
    return paragraphs(
        "Each network is trained in plain PyTorch, and dubito gets only rows that it has not seen. "
        "`resnet` has 3 blocks and learns 15,000 CIFAR-10 images; SVHN is foreign. `mlp` learns "
        "the UCI power plant set; shuffled columns are foreign, and its loss of accuracy is the "
        "share by which its RMSE grows. `signal`, a 1-D convolutional network, reads MNIST line by "
        "line, and `transformer` reads Fashion-MNIST; each set is foreign to the other. The deeper "
        "networks repeat the last block. There is one seed.",
        _aims(results),
        "A module's AUROC is by its entropy, or by the spread of an ensemble's means. Times are "
        f"processor time for {_TIMED_ROWS} rows in ONNX Runtime. The export gives all of `assess`, "
        "whose fixed cost is more than a tiny network's own.",
        table(header, (scores(n, *each) for n in SUBJECTS for each in contenders), text_columns=2),
    )


SUITE = Suite(title="Your own network", runs=_runs, report=_report, summary=_aims)
