"""Checkpoints that earlier versions saved still carry a fit on."""

import hashlib
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import dubito
from dubito.fit import problem
from dubito.fit.checkpoints import FORMAT
from dubito.fit.training import Distillation, Training
from dubito.nn import embedding
from dubito.nn.likelihoods import Categorical

HERE = Path(__file__).parent
FITS = runpy.run_path(str(HERE / "checkpoints.py"))
pytestmark = pytest.mark.filterwarnings("ignore:The label")  # of fits that hardly train


@pytest.fixture
def steps(monkeypatch):
    """The stage and the index of each step that is taken."""
    taken = []
    for kind in Training, Distillation:
        step = kind.step
        monkeypatch.setattr(kind, "step", lambda *a, f=step: (taken.append(a[:2]), f(*a)))
    return taken


def kept(version, tmp_path):
    return shutil.copytree(HERE / str(version) / "checkpoint", tmp_path / "checkpoint")


def edit_manifest(folder, **fields):
    manifest = folder / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))


def as_format_2(folder):
    """Whose stage files had no mark."""
    for path in folder.glob("*.stage"):
        tensors = safetensors.torch.load(path.read_bytes()[32:])
        del tensors["mark"]
        content = safetensors.torch.save(tensors)
        path.write_bytes(hashlib.sha256(content).digest() + content)
    edit_manifest(folder, format=2)


def plain_fit(folder, **settings):
    settings = {"method": "plain", "random_state": 7, "false_alarm": 0.2} | settings
    model = dubito.Classifier(config=dubito.Config(epochs=2), checkpoint_dir=folder, **settings)
    return model.fit(*FITS["table"]())


def said(model, words):
    return any(words in note for note in model._model.record.notes)


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_kept_checkpoint_resumes_where_it_broke_off(version, tmp_path, steps):
    model = FITS["small_fit"](kept(version, tmp_path))
    assert steps[0][1] == FITS["BROKEN_AFTER"]
    assert model.score(*FITS["table"]()) > 0.9


def test_an_old_checkpoint_keeps_its_seed_and_its_work_whatever_its_digest(tmp_path, steps):
    first = plain_fit(tmp_path)
    as_format_2(tmp_path)
    edit_manifest(tmp_path, data="of an earlier encoding")
    with pytest.raises(dubito.InputError, match="made with method"):
        plain_fit(tmp_path, method="bayes")
    steps.clear()
    model, (X, _) = plain_fit(tmp_path, random_state=None), FITS["table"]()
    assert not steps
    assert (model.predict_proba(X) == first.predict_proba(X)).all()
    assert said(model, "from an earlier version")


@pytest.mark.parametrize("other", ["tensors", "targets", "rows"])
def test_an_old_stage_that_does_not_apply_is_done_again(tmp_path, monkeypatch, other):
    expected = plain_fit(tmp_path / "ours").predict_proba(X := FITS["table"]()[0])
    with monkeypatch.context() as old:
        if other == "tensors":
            snapshot = Training.snapshot
            old.setattr(Training, "snapshot", lambda s: snapshot(s) | {"module/x": s.first_nll + 1})
        elif other == "targets":  # as when two fits shared the folder
            old.setattr(Categorical, "encode", lambda _, y: torch.as_tensor(1 - y))
        else:
            divide, rng = problem.partition, np.random.default_rng
            old.setattr(problem, "partition", lambda *a, **k: divide(*a[:4], rng(1), *a[5:], **k))
        plain_fit(tmp_path / "old")
    as_format_2(tmp_path / "old")
    stage = (tmp_path / "old" / "training.stage").read_bytes()
    model = plain_fit(tmp_path / "old")
    assert (model.predict_proba(X) == expected).all()
    assert said(model, "done again")
    assert (tmp_path / "old" / "set-aside" / "training.stage").read_bytes() == stage


def test_an_old_stage_that_is_copied_in_later_is_not_taken_up(tmp_path):
    plain_fit(folder := tmp_path / "new")
    shutil.copy(HERE / "2" / "checkpoint" / "training.stage", folder)
    assert said(plain_fit(folder), "another fit's")


@pytest.mark.slow
@pytest.mark.parametrize("has_other_knots", [False, True])
def test_an_old_auto_keeps_its_stages_but_for_other_knots_and_their_students(
    tmp_path, monkeypatch, steps, has_other_knots
):
    def fit():
        config = dubito.Config(epochs=2, members=2, widths=[0.25])
        model = dubito.Classifier(
            effort="quick", config=config, checkpoint_dir=tmp_path, random_state=0, false_alarm=0.2
        )
        return model.fit(*FITS["table"]())

    with monkeypatch.context() as old:
        knots = embedding._knots
        shift = 0.001 * has_other_knots  # of the teacher's, and not the student's
        old.setattr(embedding, "_knots", lambda x, bins: knots(x, bins) + shift * (bins > 12))
        fit()
    as_format_2(tmp_path)
    steps.clear()
    fit()
    redone = {path.stem for path in tmp_path.glob("set-aside/*")}
    assert bool(steps) == has_other_knots
    assert ({"teacher-1", "student-of-the-training"} <= redone) == has_other_knots
    assert "teacher-2" not in redone
