"""The `speed` suite on made-up data. No time is judged here."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from dubito.fitting.recipes.defaults import EFFORT_FACTORS
from dubito.runtime.file import load_model
from dubito_bench import serving, timing
from dubito_bench.harness.results import Record, Results
from dubito_bench.harness.runner import perform
from dubito_bench.members import members_of
from dubito_bench.models import fitted_image_model
from dubito_bench.public.images import load_images
from dubito_bench.registry import load_suite
from dubito_bench.speed import ensembles, fitting
from dubito_bench.speed.runs import WIDER

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning")  # of the few rows

# Each stands for all the runs that measure as it does.
SAMPLES = (
    *("ensemble/mnist/0", "int8/mnist/0", "overhead/mnist-1/0", "distilled/mnist/0"),
    *("catboost/adult/0", "process/adult/0", "overhead/adult-1/0", "pace/mnist/0"),
    "budget/mnist-dropout/0",
)


@pytest.fixture(autouse=True)
def _few_steps_and_rounds(monkeypatch):
    for effort in EFFORT_FACTORS:
        monkeypatch.setitem(EFFORT_FACTORS, effort, 0.01)
    monkeypatch.setattr(ensembles, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_TURN_SECONDS", 1e-9)
    once = partial(serving.command_over_imports, rounds=1)
    monkeypatch.setattr(serving, "command_over_imports", once)


def test_every_kind_of_run_fills_its_part_of_the_report(workspace):
    suite = load_suite("speed")
    runs = {run.name: run for run in suite.runs("reduced")}
    done = {run.measure: perform(run, "reduced", workspace) for run in map(runs.get, SAMPLES)}
    records = [
        replace(done[run.measure], name=run.name, labels=dict(run.labels))
        for run in runs.values()
        if run.labels["case"] not in ("cifar10", WIDER) or run.labels["part"] != "ensemble"
    ]
    report = suite.report(Results("reduced", tuple(records)))
    lacking = [line for line in report.splitlines() if "not run" in line]
    assert len(lacking) == 3 + 2 * 7  # the aims and the rows of the two runs that were left out

    pace = done[fitting.training_pace].figures
    assert sum(pace[part] for part in fitting.PROFILE_PARTS) == pytest.approx(1, abs=1e-3)
    assert pace["convolutions"] > 0


def test_budgets_are_judged_only_when_all_have_run_and_a_refusal_is_a_miss():
    suite = load_suite("speed")
    origin = {"schedule": "reduced", "seed": 0, "commit": None, "hardware": "", "seconds": 0}
    first, *others = (
        Record(name=r.name, labels=dict(r.labels), settings={}, figures={"is_within": 1}, **origin)
        for r in suite.runs("reduced")
        if r.labels["part"] == "budget"
    )
    assert "of 10 | at least 9 | not run |" in suite.report(Results("reduced", tuple(others)))
    refused = replace(first, figures={"is_within": 0, "refusal": "too slow"})
    report = suite.report(Results("reduced", (refused, *others)))
    assert "of 10 | at least 9 | met | 9 |" in report
    assert "| refused | refused |" in report


def test_the_three_forms_of_the_ensemble_give_the_same_answers(workspace):
    ensemble = load_model(fitted_image_model(workspace, "mnist", "ensemble").path)
    images = load_images(workspace.data, "mnist", "test")[0]
    forms = ensembles._contenders(ensemble, ensemble, members_of(ensemble), images)
    separate, eager = forms["separate"](), forms["eager"]().detach().numpy()
    np.testing.assert_allclose(separate.squeeze(), eager.squeeze(), atol=1e-5)
    logits = ensemble.network.run(ensemble.schema.read(images)[0])[0].outputs
    uncalibrated = (np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)).mean(0)
    np.testing.assert_allclose(separate.squeeze(), uncalibrated, atol=1e-5)
