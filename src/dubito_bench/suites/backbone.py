"""A searched head on a pretrained network, from few CIFAR-10 images, beside a linear probe."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import entr, logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from dubito import Classifier, load, metrics
from dubito.arrays import Array, Floats
from dubito.backbones.exporting import freeze
from dubito.backbones.loading import load_models
from dubito.backbones.search import latency_ms
from dubito.data.images.collection import find_images
from dubito.data.images.features import FeatureSchema
from dubito.data.images.statistics import pixel_statistics
from dubito.progress import Silent
from dubito.runtime.model import Model
from dubito_bench.datasets import load_images
from dubito_bench.internals import backbone_features, backbone_inputs, model_of
from dubito_bench.report import against_aim, cell, paragraphs, table
from dubito_bench.results import Results
from dubito_bench.suite import Figures, Run, Schedule, Suite, Workspace, prefixed
from dubito_bench.timing import Contender, command_cost, interleaved, metered

_BACKBONE = "facebook/dinov2-small"
_TRAINING_IMAGES = 2_000
_TESTED = {"reduced": (2_000, 1_000), "paper": (10_000, 5_000)}  # of CIFAR-10, and of SVHN
_SCORES = ("accuracy", "nll", "ece", "ood_auroc")
_KNOWN_CLASSES, _FEW_IMAGES, _JUDGED_IMAGES = 5, 300, 500
_SHARES = {"eighth": 1 / 8, "free": None}  # of the full time, as a budget
_AIMS = (  # each ends with its least and its most
    ("eighth", "time over the full time", "ratio", (None, 0.125)),
    ("eighth", "accuracy", "accuracy", (0.92, None)),
    ("eighth", "AUROC against the other classes", "ood_auroc", (0.85, None)),
    ("free", "time over the full time", "ratio", (None, 0.5)),
    ("free", "AUROC against the other classes", "ood_auroc", (0.93, None)),
)
_CASES = {"eighth": "An eighth of the full time", "free": "No budget"}


def quality(
    workspace: Workspace, seed: int, fit: Mapping[str, Any], train: int, test: int, foreign: int
) -> Figures:
    """The fit may find its features in the cache, so its time is only a lower bound."""
    X, y = _first(workspace, "cifar10", "train", train)
    estimator = Classifier(**fit, random_state=seed, verbose=False)
    with metered() as cost:
        estimator.fit(X, y)
    model = model_of(estimator)
    schema = _schema(model)
    X_test, y_test = _first(workspace, "cifar10", "test", test)
    X_foreign, _ = _first(workspace, "svhn", "test", foreign)
    trained, tested, ood = (backbone_features(schema, images) for images in (X, X_test, X_foreign))
    own, other = (
        pixel_statistics(np.array(backbone_inputs(schema, x))) for x in (X_test, X_foreign)
    )
    scores = model.evaluate(schema.encode(tested, own), y_test, ood=schema.encode(ood, other))
    linear = _linear_probe(trained, y, tested, y_test, ood)
    return (
        {name: scores[name] for name in (*_SCORES, "coverage", "unfamiliar", "ood_unfamiliar")}
        | prefixed("linear", linear)
        | cost
        | _latency(model, X_test[:1])
    )


def searched(
    workspace: Workspace, seed: int, backbone: Any, share: float | None, train: int, test: int
) -> Figures:
    """A fit on half the classes, within a `share` of the full backbone's time if there is one."""
    (X, y), (X_test, y_test) = (
        load_images(workspace.data, "cifar10", p) for p in ("train", "test")
    )
    learnt = np.flatnonzero(y < _KNOWN_CLASSES)[:train]
    known, unknown = (
        np.flatnonzero((y_test < _KNOWN_CLASSES) == is_known)[:test] for is_known in (True, False)
    )
    (pretrained,) = load_models(backbone, find_images(X[:1], None).shapes(), None, Silent())
    full, image = freeze(pretrained, streamlined=False), X_test[:1]
    (pixels,) = find_images(image, None).framed(full.framing)
    limit = share and share * latency_ms(full)
    estimator = Classifier(
        backbone=backbone, max_latency_ms=limit, random_state=seed, verbose=False
    )
    with metered() as cost:
        estimator.fit(X[learnt], y[learnt])
    model = model_of(estimator)
    scores = model.evaluate(X_test[known], y_test[known], ood=X_test[unknown])
    contenders: dict[str, Contender] = {
        "assess": partial(estimator.assess, image),
        "full": partial(full.features, pixels),
    }
    trials = _schema(model).backbone.trials
    return (
        {name: scores[name] for name in (*_SCORES, "unfamiliar", "ood_unfamiliar")}
        | {"chosen": str(trials[0]), "candidates": len(trials), "cpu_minutes": cost["cpu_minutes"]}
        | interleaved(contenders, rounds=25, clock=time.process_time).figures("assess", over="full")
    )


def whole_fit(workspace: Workspace, seed: int, backbone: str, train: int) -> Figures:
    """The command from its start to its end, with the cache off."""
    X, y = _first(workspace, "cifar10", "train", train)
    with tempfile.TemporaryDirectory(dir=workspace.work) as folder:
        images, file = Path(folder, "images.npz"), Path(folder, "model.dubito")
        np.savez(images, images=X, labels=y)
        options = ("--backbone", backbone, "--seed", seed, "-o", file)
        cost = command_cost("fit", images, *options, DUBITO_CACHE="off")
        times = {"fit_minutes": cost["wall_seconds"] / 60, "cpu_minutes": cost["cpu_seconds"] / 60}
        return times | _latency(model_of(load(file)), X[:1])


def _first(workspace: Workspace, name: str, part: str, count: int) -> tuple[Array, Array]:
    images, labels = load_images(workspace.data, name, part)
    return images[:count], labels[:count]


def _schema(model: Model) -> FeatureSchema:
    assert isinstance(model.schema, FeatureSchema)
    return model.schema


def _linear_probe(
    trained: Floats, y: Array, tested: Floats, y_test: Array, ood: Floats
) -> dict[str, float]:
    """Its scaling and its penalty are chosen by the cross-validated loss on the training rows."""
    steps = [("scaling", "passthrough"), ("linear", LogisticRegression(max_iter=500))]
    choices = [
        {"scaling": [StandardScaler(), "passthrough"], "linear__C": np.logspace(-2, 1, 7)},
        {"scaling": [Normalizer()], "linear__C": np.logspace(1, 4, 7)},
    ]
    probe = GridSearchCV(Pipeline(steps), choices, scoring="neg_log_loss").fit(trained, y)
    probabilities = probe.predict_proba(tested)
    entropies = (entr(probe.predict_proba(rows)).sum(axis=1) for rows in (tested, ood))
    energies = (-logsumexp(probe.decision_function(rows), axis=1) for rows in (tested, ood))
    return {
        "accuracy": metrics.accuracy(y_test, probabilities),
        "nll": metrics.nll(y_test, probabilities),
        "ece": metrics.ece(y_test, probabilities),
        "ood_auroc": metrics.ood_auroc(*entropies),
        "energy_auroc": metrics.ood_auroc(*energies),
    }


def _latency(model: Model, image: Array) -> Figures:
    """The head is all that `assess` computes from one image's features, novelty included."""
    schema, policy = _schema(model), model.policy()
    (pixels,) = backbone_inputs(schema, image)
    features = schema.backbone.features(pixels)[None]

    def head() -> object:
        return model.answers(schema.encode(features, pixel_statistics(pixels[None])), policy)

    timings = interleaved({"head": head, "backbone": lambda: schema.backbone.features(pixels)})
    return timings.figures("head", over="backbone")


def _runs(schedule: Schedule) -> Iterator[Run]:
    test, foreign = _TESTED[schedule]
    timed = {"backbone": _BACKBONE, "train": _TRAINING_IMAGES}
    minutes = 2 + (_TRAINING_IMAGES + test + foreign) / 320
    sizes = {"train": _TRAINING_IMAGES, "test": test, "foreign": foreign}
    tested = {"fit": {"backbone": _BACKBONE}} | sizes
    yield Run(quality, {"part": "quality"}, 0, tested, ("cifar10", "svhn"), minutes, alone=True)
    yield Run(whole_fit, {"part": "time"}, 0, timed, ("cifar10",), minutes=8, alone=True)
    for case, share in _SHARES.items():
        few = {"backbone": _BACKBONE, "share": share, "train": _FEW_IMAGES, "test": _JUDGED_IMAGES}
        yield Run(searched, {"part": "search", "case": case}, 0, few, ("cifar10",), 3, alone=True)


def _report(results: Results) -> str:
    return paragraphs(
        "### The search for size and precision",
        _search_report(results.where(part="search")),
        "### Against a linear probe",
        _probe_report(results),
    )


def _aims(results: Results) -> str:
    aims = [
        [f"{_CASES[case]}: {title}", *against_aim(partial(results.mean, figure, case=case), *aim)]
        for case, title, figure, aim in _AIMS
    ]
    return table(["Figure", "Aim", "Outcome", "Here"], aims, text_columns=3)


def _summary(results: Results) -> str:
    about = f"`{_BACKBONE}` on {_FEW_IMAGES} images of five CIFAR-10 classes, on one seed."
    return paragraphs(about, _aims(results.where(part="search")))


def _search_report(results: Results) -> str:
    shown = {"assess_ms": 1, "full_ms": 1, "nll": 3, "unfamiliar": 3, "ood_unfamiliar": 3}
    shown["cpu_minutes"] = 1
    fits = [
        [_CASES[case], str(own.records[0].figures["chosen"])]
        + [cell(own, figure, decimals) for figure, decimals in shown.items()]
        for case, own in results.by("case", _CASES).items()
        if own.records
    ]
    return paragraphs(
        f"`{_BACKBONE}` on the first {_FEW_IMAGES} training images of CIFAR-10's first five "
        f"classes, judged on their first {_JUDGED_IMAGES} test images and against as many of the "
        "other five. The full time is that of the backbone alone, at 224 pixels in float32 and as "
        "exported. It takes turns with the whole of `assess` on one image, in processor time on "
        "one thread. The search was designed on other training images of CIFAR-10.",
        _aims(results),
        table(["", "chosen", *(name.replace("_", " ") for name in shown)], fits, text_columns=2),
    )


def _probe_report(results: Results) -> str:
    scored, (test, foreign) = results.where(part="quality"), _TESTED[results.schedule]
    fits = {"with the cache as it was": scored, "whole, with no cache": results.where(part="time")}
    costs = {"fit_minutes": 1, "cpu_minutes": 1, "backbone_ms": 0, "head_ms": 2, "ratio": 4}
    return paragraphs(
        f"`{_BACKBONE}` on the first {_TRAINING_IMAGES:,} training images of CIFAR-10, judged on "
        f"its first {test:,} test images and against the first {foreign:,} of SVHN.",
        table(
            ["", "accuracy", "NLL", "ECE", "AUROC against SVHN", "by energy"],
            [
                [name, *(cell(scored, prefix + score, 4) for score in _SCORES), by_energy]
                for name, prefix, by_energy in (
                    ("dubito", "", ""),
                    ("logistic regression", "linear_", cell(scored, "linear_energy_auroc", 4)),
                )
            ],
        ),
        "The logistic regression sees the same features, and is tuned by cross-validation. Its "
        "AUROC is by entropy, and is better by the energy of its logits. dubito "
        f"calls a share of {cell(scored, 'unfamiliar')} of the test images unfamiliar, and "
        f"{cell(scored, 'ood_unfamiliar')} of SVHN.",
        "No setting was tuned on SVHN, but the novelty score is the better there of two designs, "
        "which may flatter it.",
        table(
            ["fit", "minutes", "CPU minutes", "backbone, ms", "head, ms", "head over backbone"],
            [
                [name, *(cell(group, figure, decimals) for figure, decimals in costs.items())]
                for name, group in fits.items()
            ],
        ),
    )


SUITE = Suite(title="A pretrained backbone", runs=_runs, report=_report, summary=_summary)
