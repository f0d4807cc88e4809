"""Checkpoints that earlier versions saved still carry a fit on."""

import json
import re
import runpy
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import dubito
from dubito.fit.checkpoints import FORMAT, Checkpoints, upgraded
from dubito.fit.run import Run
from dubito.fit.training import Training
from dubito.methods.auto import joint

HERE = Path(__file__).parent
FITS = runpy.run_path(str(HERE / "checkpoints.py"))


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_kept_checkpoint_resumes_where_it_broke_off(version, tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / str(version) / "checkpoint", tmp_path / "checkpoint")
    taken, step = [], Training.step
    monkeypatch.setattr(Training, "step", lambda *a: (taken.append(a[1]), step(*a)))
    model = FITS["small_fit"](folder)
    assert taken[0] == FITS["BROKEN_AFTER"]
    assert model.score(*FITS["table"]()) > 0.9


@pytest.mark.slow
def test_what_auto_saves_changes_only_with_the_format_and_format_1_upgrades_to_it(
    tmp_path, monkeypatch
):
    stages, save = [], Run._save

    def keeping(run, name, stage, *position):
        stages.append((f"{run.checkpoints.folder.name}/{name.replace(' ', '-')}", stage))
        save(run, name, stage, *position)

    monkeypatch.setattr(Run, "_save", keeping)
    old, kept = (
        json.loads((HERE / str(version) / "checkpoint-layouts.json").read_text())
        for version in (1, FORMAT)
    )
    assert FITS["layouts"](tmp_path) == kept
    assert dict(stages).keys() == old.keys()
    for name, stage in stages:
        assert upgraded(shapes_in(old[name]), stage) == shapes_in(kept[name])


@pytest.mark.slow
def test_what_the_default_searches_save_changes_only_with_the_format(tmp_path):
    kept = json.loads((HERE / str(FORMAT) / "default-layouts.json").read_text())
    found = FITS["default_layouts"](tmp_path)
    assert {stage: found.get(stage) for stage in kept} == kept


def shapes_in(layout):
    return dict(re.findall(r"([^\s\[]+)(\[.*?\])?", layout))


def test_a_stage_that_does_not_fit_the_network_is_refused_and_left_alone(tmp_path):
    folder = shutil.copytree(HERE / str(FORMAT) / "checkpoint", tmp_path / "checkpoint")
    stages = Checkpoints(folder, seed=0)
    snapshot = stages.load("training")
    del snapshot["module/best_nll"]
    stages.save("training", snapshot)
    with pytest.raises(dubito.InputError, match="does not fit this plan"):
        FITS["small_fit"](folder)
    assert stages.load("training").keys() == snapshot.keys()


@pytest.mark.slow
def test_auto_keeps_to_the_plan_of_a_checkpoint_of_format_1(tmp_path):
    config = dubito.Config(epochs=2, members=2)
    model = dubito.Classifier(config=config, checkpoint_dir=tmp_path, false_alarm=0.2)
    # What that version left: the stages of the paper's search, under settings that do not name it.
    with patch.object(joint, "is_needed", return_value=True):
        expected = model.fit(*FITS["table"]()).predict_proba(FITS["table"]()[0])
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 1}))
    with patch.object(Training, "step", side_effect=AssertionError("finished work was redone")):
        for _ in range(2):  # the first rewrites the manifest
            assert (model.fit(*FITS["table"]()).predict_proba(FITS["table"]()[0]) == expected).all()
