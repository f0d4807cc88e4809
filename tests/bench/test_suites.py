"""Each suite on made-up data: every kind of run works, and its results decide every claim."""

import warnings
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest

from dubito import Classifier, Regressor
from dubito.config import Config
from dubito.predictive.mixture import ClassMixture
from dubito_bench import image_scores, internals, toy_problems
from dubito_bench.datasets import UCI, load_images
from dubito_bench.depths import depth_figures
from dubito_bench.models import cached_model, model_to_time
from dubito_bench.page import figures_page, records_path, write_suite
from dubito_bench.results import NotRun, Record, Results, jsonable
from dubito_bench.running import execute
from dubito_bench.suite import SCHEDULES, above_zero, among_best, leads
from dubito_bench.suites import load_suite
from dubito_bench.suites.uci import mean_ranks
from dubito_bench.table_scores import white_noise

SPEED_UP = "speed/ensemble/0"
# The runs that are really done, in miniature. Each stands for all that measure as it does.
SAMPLES = {
    "mnist": ["scores/plain/0", "latency/plain/0", "scores/depth-search/0", SPEED_UP],
    "cifar10": ["scores/dun/0", "latency/dun/0", "scores/depth-search/0", SPEED_UP],
    "tables": ["noise/heart/plain/0", "noise/heart/catboost/0"],
    "uci": ["gap/yacht/plain/0", "standard/yacht/catboost/0", "latency/0"],
    "toy": [
        *(
            "curves/clusters/dun/0",
            "curves/matern/gp/0",
            "objectives/marginal/0",
        ),
        *("spirals/dun/10-blocks/0", "spirals/fixed/1-blocks/0"),
    ],
    "ablations": [
        *("last-n/mnist/last-1/0", "last-n/mnist/last-1/latency/0"),
        *("controllers/energy/random/0", "controllers/mnist/random/0"),
    ],
}


def miniature(settings):
    def brief(fit):
        narrow = {"widths": [0.25]} if "dataset" in fit and fit["method"] != "dun" else {}
        return fit | {"config": {**fit.get("config", {}), "epochs": 1} | narrow}

    changes = {"steps": 3, "rotated": 4, "corrupted": 1}
    if "fit" in settings:
        changes["fit"] = brief(settings["fit"])
    if "rival" in settings:  # networks that the other samples have fitted or exported
        method = "plain" if settings["fit"]["dataset"] == "mnist" else "dun"
        changes["fit"] = changes["rival"] = brief(settings["rival"] | {"method": method})
    if "fits" in settings:
        changes["fits"] = {method: brief(fit) for method, fit in settings["fits"].items()}
    return {name: changes.get(name, value) for name, value in settings.items()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning")  # of the few rows
@pytest.mark.usefixtures("short_turns")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_suite_fills_its_tables_plots_and_claims(name, workspace, tmp_path):
    suite = load_suite(name)
    runs = {run.name: run for run in suite.runs("reduced")}
    done = {
        run.measure: execute(replace(run, settings=miniature(run.settings)), "reduced", workspace)
        for run in map(runs.get, SAMPLES[name])
    }
    for schedule in SCHEDULES:
        for run in suite.runs(schedule):
            own = {"name": run.name, "labels": dict(run.labels), "seed": run.seed}
            record = replace(
                done[run.measure], schedule=schedule, settings=jsonable(run.settings), **own
            )
            if run.seed == 0:
                record.append_to(records_path(tmp_path, name))
    tables = write_suite(tmp_path, name, suite, "reduced")
    assert len(list(tmp_path.glob("plots/*.png"))) == len(suite.plots)
    page = figures_page(tmp_path, {name: suite}, tmp_path)
    assert "not run" not in (page + tables).lower()
    assert page.count("| [undecided: 1 of 3 seeds]") == len(suite.claims)


@pytest.mark.parametrize("name", SAMPLES)
def test_without_results_nothing_is_decided_or_drawn(name, tmp_path):
    suite, nothing = load_suite(name), Results("reduced", ())
    assert "not run" in suite.report(nothing).lower()
    for ask in (*(claim.decide for claim in suite.claims), *suite.plots.values()):
        with pytest.raises(NotRun):
            ask(nothing)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", SAMPLES)
def test_runs_have_their_own_names_and_settings_that_their_method_uses(
    name, schedule, synthetic_data
):
    runs = list(load_suite(name).runs(schedule))
    assert len({run.name for run in runs}) == len(runs)
    rows = np.random.default_rng(0).normal(size=(40, 2))
    kind, y = (Regressor, rows[:, 0]) if name in ("uci", "toy") else (Classifier, rows[:, 0] > 0)
    inputs = {None: (rows, y)} | {
        images: load_images(synthetic_data, images, "train") for images in ("mnist", "cifar10")
    }
    for fit in {
        str(r.settings["fit"]): dict(r.settings["fit"]) for r in runs if "fit" in r.settings
    }.values():
        dataset, config = fit.pop("dataset", None), Config(**fit.pop("config", {}))
        with warnings.catch_warnings(action="error"):
            internals.plan(kind(**fit, config=config), *inputs[dataset])


def test_rejection_drops_the_most_uncertain_rows_first():
    correct = np.array([True] * 8 + [False] * 2)
    curve = image_scores.rejection_curve(correct, np.arange(10.0), np.arange(10.0, 20.0))
    at = dict(zip(image_scores.REJECTION_RATES, curve, strict=True))
    assert [at[0.0], at[0.5], at[0.6], at[0.95]] == pytest.approx([0.4, 0.8, 1.0, 1.0])


def test_pruning_gives_the_deeper_mass_to_the_last_depth_kept():
    of_truth = np.array([0.2, 0.6, 0.9])
    logits = np.log(np.c_[of_truth, 1 - of_truth])[:, None]
    figures = depth_figures(ClassMixture(logits, np.array([0.1, 0.44, 0.46])), np.array([0]))
    assert (figures["chosen_depth"], figures["accuracy_by_depth"]) == (1, [0, 1, 1])
    assert figures["pruned_nll"] == pytest.approx(-np.log(0.1 * 0.2 + 0.9 * 0.6))


def test_ranks_use_only_the_splits_that_all_methods_have():
    def record(table, method, seed, nll):
        labels, blank = {"table": table, "method": method}, {"commit": None, "hardware": ""}
        return Record(
            name="",
            schedule="reduced",
            labels=labels,
            seed=seed,
            settings={},
            seconds=0,
            figures={"nll": nll},
            **blank,
        )

    records = [record(table, "a", 0, 3 if table == "yacht" else 1) for table in UCI]
    records += [record(table, "a", 1, 100) for table in UCI]
    records += [record(table, "b", 0, 2) for table in UCI]
    ranks = mean_ranks(Results("reduced", tuple(records)), "nll", ["a", "b"])
    assert pd.DataFrame(ranks).to_dict("index") == {0: pytest.approx({"a": 10 / 9, "b": 17 / 9})}
    with pytest.raises(NotRun):
        mean_ranks(Results("reduced", tuple(records[:-1])), "nll", ["a", "b"])


@pytest.mark.parametrize(
    ("margins", "held"),
    [
        ([0.2, 1.2, 2.2], True),  # the standard error is 0.577
        ([0.1, 1.1, 2.1], None),
        ([-0.2, -1.2, -2.2], False),
        ([0, 0, 0], None),
        ([5, 5, np.nan], None),
    ],
)
def test_a_claim_takes_three_seeds_and_two_standard_errors(margins, held):
    assert above_zero(pd.Series(margins)).held is held


def test_places_are_decided_in_pairs_and_a_tie_is_undecided():
    splits = pd.Series([0.0, 100.0, 200.0])  # they differ far more than the methods do
    scores = {"a": splits + 1, "b": splits + 1, "c": splits + 2}
    assert among_best(scores, "c") == (True, "c 102, a 101, b 101", 3)
    assert [among_best(scores, "a", n).held for n in (1, 2, 3)] == [False, None, True]
    assert [among_best(scores, "a", n, lowest=True).held for n in (1, 2)] == [None, True]


def test_the_evidence_says_when_only_a_stronger_baseline_beats_us():
    blank = {"name": "", "schedule": "reduced", "settings": {}, "commit": None, "hardware": ""}
    records = tuple(
        Record(labels={"method": method}, seed=seed, seconds=0, figures={"f1": f1}, **blank)
        for method, f1 in (("ours", 0.8), ("theirs", 0.9))
        for seed in range(3)
    )
    beaten, unbeaten = (
        leads("f1", "method", "ours", ["theirs"], 1, published)(Results("reduced", records))
        for published in (0.7, 0.85)
    )
    assert unbeaten == (False, "theirs 0.9, ours 0.8 [ours 0.85]", 3)
    assert beaten.evidence.endswith("a stronger baseline beats ours")


@pytest.mark.slow
def test_corruptions_repeat_and_grow_with_their_level(synthetic_data):
    images = load_images(synthetic_data, "mnist", "test")[0]
    (mild, rows), again, (severe, _) = (
        image_scores.corrupt_images(images, level, 2) for level in (1, 1, 5)
    )
    assert mild.shape == (30, 28, 28)
    np.testing.assert_array_equal(mild, again[0])
    assert 0 < abs(mild - 1.0 * images[rows]).mean() < abs(severe - 1.0 * images[rows]).mean()


def test_white_noise_keeps_scales_and_loses_dependence():
    x = np.random.default_rng(0).normal(50, 10, 500)
    noise = white_noise(pd.DataFrame({"x": x, "y": x, "c": x > 70}), np.random.default_rng(1))
    assert [noise["x"].mean(), noise["x"].std(), noise["c"].mean()] == pytest.approx(
        [50, 10, 0.5], rel=0.1
    )
    assert abs(noise["x"].corr(noise["y"])) < 0.1


def test_the_toy_clusters_leave_gaps():
    points = toy_problems.make_curve("matern", 0)
    assert not ((points.x > -1) & (points.x < 0.5)).any()
    assert points.is_away[np.abs(points.grid + 0.25).argmin()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning")  # of the few rows
@pytest.mark.parametrize("method", ["plain", "bayes", "dropout", "ensemble", "laplace", "mimo"])
def test_a_baseline_is_timed_on_a_proxy_with_the_same_operators(method, workspace):
    config = {"epochs": 2, "widths": [0.25]} | ({"members": 2} if method == "ensemble" else {})
    fit = {"dataset": "mnist", "method": method, "effort": "quick", "config": config}
    proxy = model_to_time(workspace, 0, fit)
    assert not (workspace.work / "models").exists()
    trained = cached_model(workspace, **fit).estimator

    def outline(model):
        graph = onnx.load_from_string(internals.model_of(model).network.graph).graph
        return [node.op_type for node in graph.node], [list(t.dims) for t in graph.initializer]

    assert outline(proxy) == outline(trained)
