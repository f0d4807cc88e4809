"""The `speed` suite on made-up data. No time is judged here."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from dubito.bench import serving, timing
from dubito.bench.harness.results import Results
from dubito.bench.harness.runner import perform
from dubito.bench.models import fitted_image_model
from dubito.bench.public.images import load_images
from dubito.bench.registry import load_suite
from dubito.bench.speed import ensembles, fitting
from dubito.fitting.recipes.defaults import EFFORT_FACTORS
from dubito.runtime.file import load_model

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
        if run.name != "ensemble/cifar10/0"
    ]
    report = suite.report(Results("reduced", tuple(records)))
    lacking = [line for line in report.splitlines() if "not run" in line]
    assert len(lacking) == 10  # the three aims and seven rows of the run that was left out

    pace = done[fitting.training_pace].figures
    assert sum(pace[part] for part in fitting.PROFILE_PARTS) == pytest.approx(1, abs=1e-3)
    assert pace["convolutions"] > 0


def test_the_three_forms_of_the_ensemble_give_the_same_answers(workspace):
    ensemble = load_model(fitted_image_model(workspace, "mnist", "ensemble").path)
    images = load_images(workspace.data, "mnist", "test")[0]
    forms = ensembles._contenders(ensemble, ensemble, ensembles._members(ensemble), images)
    separate, eager = forms["separate"](), forms["eager"]().detach().numpy()
    np.testing.assert_allclose(separate.squeeze(), eager.squeeze(), atol=1e-5)
    logits = ensemble.network.run(ensemble.schema.read(images)[0])[0].outputs
    uncalibrated = (np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)).mean(0)
    np.testing.assert_allclose(separate.squeeze(), uncalibrated, atol=1e-5)
