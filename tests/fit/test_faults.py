import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.base import clone

from dubito import Config, Regressor
from dubito.config import FitOptions
from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.errors import DubitoWarning, InputError, TrainingError
from dubito.fit import run as runner
from dubito.fit.checkpoints import FORMAT, Checkpoints, locked
from dubito.fit.training import DivergedError, Stage
from dubito.progress import Silent


class Counter(Silent):
    """Presses Ctrl-C at one update."""

    def __init__(self, interrupt_at=None):
        self.updates, self.interrupt_at = 0, interrupt_at

    def update(self, stage, done):
        self.updates += 1
        if self.updates == self.interrupt_at:
            raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "dun"])
def test_a_fit_broken_again_and_again_ends_with_the_same_model(
    fit, values, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(runner, "SAVE_INTERVAL", 0)
    config = {"epochs": 2, "members": 2, "widths": [0.25]} if method == "auto" else {"epochs": 6}
    unbroken = fit(values, method, **config)
    options = {"checkpoint_dir": tmp_path}
    for breaks in range(40):
        try:  # ever later, since trees are grown again and finished stages are reported again
            resumed = fit(
                values, method, progress=Counter(13 + 8 * breaks), options=options, **config
            )
            break
        except KeyboardInterrupt:
            continue
    assert 0 < breaks < 39
    assert resumed.network.graph == unbroken.network.graph
    assert resumed.record == unbroken.record
    assert resumed.held_out_scores == unbroken.held_out_scores


KILLED_FIT = """
import sys, numpy as np, dubito, dubito.fit.run as runner
runner.SAVE_INTERVAL = 0
X = np.random.default_rng(0).normal(size=(200, 3))
model = dubito.Regressor(
    method="bayes", config=dubito.Config(epochs=30), checkpoint_dir=sys.argv[1], random_state=0
)
print(model.fit(X, X.sum(1)).predict(X).tolist())
"""


@pytest.mark.slow
def test_a_killed_process_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runner, "SAVE_INTERVAL", 0)  # as the script does

    def command(folder):
        return [sys.executable, "-c", KILLED_FIT, str(tmp_path / folder)]

    with subprocess.Popen(command("killed"), stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (tmp_path / "killed" / "training.stage").exists():
            time.sleep(0.01)
        with pytest.raises(InputError, match="Another fit"), locked(tmp_path / "killed"):
            pass
        process.kill()
        assert not process.stdout.read()
    for name in ("killed", "whole"):
        monkeypatch.setattr(sys, "argv", ["fit", str(tmp_path / name)])
        exec(KILLED_FIT, {})
    resumed, unbroken = capsys.readouterr().out.splitlines()
    assert resumed == unbroken


def test_a_second_fit_is_refused_for_as_long_as_the_first_runs(make_table, tmp_path, monkeypatch):
    model = Regressor(method="plain", config=Config(epochs=1), checkpoint_dir=tmp_path)
    rows, refusals = make_table(300, 0), []

    def meeting_another(work):
        def meet(*given, **named):
            with monkeypatch.context() as second:
                second.delattr(TrainingSet, "prepare")  # it is refused before it reads its data
                with pytest.raises(InputError, match="Another fit is using"):
                    clone(model).fit(*rows)
            refusals.append(work)
            return work(*given, **named)

        return meet

    monkeypatch.setattr(TrainingSet, "prepare", meeting_another(TrainingSet.prepare))
    monkeypatch.setattr(runner.Run, "stage", meeting_another(runner.Run.stage))
    with pytest.raises(InputError, match="Every target"):  # a fit that fails lets go too
        model.fit(rows[0], np.ones(300))
    model.fit(*rows)
    assert len(refusals) == 3


@pytest.mark.parametrize("other", ["data", "seed"])
def test_a_stage_of_another_fit_is_never_loaded(fit, values, tmp_path, other):
    def fitted(data, folder, seed=0):
        return fit(data, "plain", options={"checkpoint_dir": folder, "seed": seed}, epochs=2)

    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    first = fitted(values, ours)
    if other == "data":
        fitted(replace(values, targets=-values.targets), theirs)
    else:
        fitted(values, theirs, seed=1)
    for _ in range(2):
        shutil.copy(theirs / "training.stage", ours)
        again = fitted(values, ours)
        assert again.network.graph == first.network.graph
        assert any("another fit's" in note for note in again.record.notes)
    assert len(list((ours / "set-aside").iterdir())) == 2


def test_a_fit_without_a_seed_takes_the_checkpoints(fit, values, tmp_path):
    options = {"checkpoint_dir": tmp_path, "seed": None}
    first, second = (fit(values, "bayes", options=options, epochs=2) for _ in range(2))
    assert first.network.graph == second.network.graph


def test_a_foreign_or_damaged_checkpoint_is_refused(fit, values, labels, tmp_path):
    options = {"checkpoint_dir": tmp_path}
    fit(values, "plain", options=options, epochs=1)
    with pytest.raises(InputError, match="other data"):
        fit(labels, "plain", options=options, epochs=1)
    with pytest.raises(InputError, match="made with config"):
        fit(values, "plain", options=options, epochs=2)
    with pytest.raises(InputError, match="seed 0, not 1"):
        fit(values, "plain", options=options | {"seed": 1}, epochs=1)

    stage, manifest = tmp_path / "training.stage", tmp_path / "checkpoint.json"
    stage.write_bytes(stage.read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match="damaged"):
        fit(values, "plain", options=options, epochs=1)
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        fit(values, "plain", options=options, epochs=1)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"monotone": {"a": -1}}, "other monotone directions"),
        ({"monotone": None}, "other monotone directions"),
        ({"exposure": None}, "another exposure"),
        ({"column_types": {"b": "ignore"}}, "other data.* column_types"),
    ],
)
def test_a_refusal_names_the_setting_that_changed_the_rows(make_table, tmp_path, other, cause):
    def opened(**changes):
        X, y = make_table(50, 0)
        X, stated = X.assign(years=1 + X["a"] ** 2), {"monotone": {"a": 1}, "exposure": "years"}
        data = TrainingSet.prepare(X, y**2, target_type=Quantity, **stated | changes)
        return Checkpoints.open(tmp_path, data, FitOptions(), Silent().note)

    opened().save("training", {})
    with pytest.raises(InputError, match=f"made with {cause}"):
        opened(**other)
    manifest = tmp_path / "checkpoint.json"
    saved = json.loads(manifest.read_text())
    del saved["monotone"], saved["exposure"]  # an earlier version saved neither
    manifest.write_text(json.dumps(saved))
    assert opened().load("training") == {}


@pytest.mark.slow
def test_a_diverging_loss_is_retried_at_a_lower_rate(fit, values):
    model = fit(values, "plain", epochs=100, learning_rate=5.0)
    assert any("diverged" in note for note in model.record.notes)
    assert model.held_out_scores["nll"] < 1.5


def test_a_loss_that_always_diverges_is_reported(fit, values):
    with pytest.raises(TrainingError, match="lower learning_rate"):
        fit(values, "plain", epochs=10, learning_rate=1e9)


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["methods.outliers.VAETraining", "fit.training.Distillation"])
def test_learning_rate_is_not_blamed_where_it_does_not_reach(fit, labels, monkeypatch, stage):
    def diverge(*_):
        raise DivergedError

    monkeypatch.setattr(f"dubito.{stage}.step", diverge)
    with pytest.raises(TrainingError, match="another random_state"):
        fit(labels, "auto", options={"effort": "quick"}, epochs=1, members=2)


def test_a_model_too_large_to_save_is_refused_before_it_trains(fit, values, monkeypatch):
    monkeypatch.delattr(runner.Run, "stage")
    with pytest.raises(InputError, match="too large for a model file"):
        fit(values, "ensemble", members=400_000)


def test_a_checkpoint_that_cannot_be_replaced_does_not_end_the_fit(
    fit, values, tmp_path, monkeypatch
):
    rename = Path.replace

    def as_on_windows(draft, destination):
        if destination.suffix == ".stage":
            raise PermissionError(13, "Access is denied", str(draft), None, str(destination))
        return rename(draft, destination)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    monkeypatch.setattr("dubito.atomic._WAITS", ())
    with pytest.warns(DubitoWarning, match=r"Could not replace .*training\.stage"):
        fit(values, "plain", options={"checkpoint_dir": tmp_path}, epochs=1)


def test_a_constant_target_is_refused(fit, make_table):
    data = TrainingSet.prepare(make_table(50, 0)[0], np.full(50, 7.0), target_type=Quantity)
    with pytest.raises(InputError, match="Every target is 7"):
        fit(data, "plain")


@pytest.mark.slow
def test_weights_of_any_size_train(fit, make_table):
    weights = np.r_[1.0, np.full(99, 1e-60)]
    data = TrainingSet.prepare(*make_table(100, 0), target_type=Quantity, sample_weight=weights)
    assert "diverged" not in " ".join(fit(data, "auto", epochs=1).record.notes)


@pytest.mark.parametrize(("saving", "steps_between"), [(0.0, 6), (1.0, 21), (2.0, 41)])
def test_snapshots_that_are_slow_to_write_come_less_often(monkeypatch, saving, steps_between):
    now, saved_after = [0.0], []

    class SecondLong(Stage):
        def step(self, index, done):
            now[0] += 1

    class Disk:
        def load(self, stage):
            return None

        def save(self, stage, snapshot):
            now[0] += saving
            saved_after.append(int(snapshot["position"][0]))

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=lambda: now[0]))
    runner.Run(0, Silent(), Disk()).stage(SecondLong, 99)
    assert saved_after[1] - saved_after[0] == steps_between
