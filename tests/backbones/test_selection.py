"""PyTorch stands in for the frozen graphs, and a formula for their timings."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.preprocessing import normalize
from torch import nn

from dubito.backbones import selection
from dubito.backbones.pretrained import Pretrained
from dubito.backbones.selection import distortion, held_out_nll, separation
from dubito.config import Config, FitOptions
from dubito.data.features import Backbone
from dubito.data.images import find_images
from dubito.data.pictures import Framing
from dubito.errors import InputError
from dubito.fit import extraction
from dubito.progress import Silent

LABELS = np.arange(60) % 3
IMAGES = np.random.default_rng(0).integers(40, size=(60, 32, 32, 3), dtype=np.uint8)
IMAGES += np.uint8(200 * np.eye(3))[LABELS, None, None]


class Seeing(nn.Module):
    """It sees the colour at the sizes for which `sees` holds, and noise at the others."""

    def __init__(self, sees):
        super().__init__()
        self.sees = sees

    def forward(self, pixels):
        colours = torch.einsum("nchw,cd->ndhw", pixels, torch.eye(3)).mean((2, 3))
        return colours if self.sees(pixels.shape[-1]) else torch.sin(1e5 * colours)


@dataclass(frozen=True, eq=False)
class Unfrozen(Backbone):
    model: Pretrained = None
    blur: float | None = None  # how much its int8 spoils

    def features(self, pixels):
        exact = self.model.features(pixels[None])[0]
        return exact + (self.blur or 0) * np.sin(1e5 * exact)


def unfrozen(model):
    return Unfrozen(
        model.name, f"{model.name} {model.framing}".encode(), model.framing, model=model
    )


def made_up_ms(backbone, deadline=None):
    return 2 + backbone.shape.height**2 / (10 if backbone.blur is None else 20)


@pytest.fixture
def fit(monkeypatch):
    monkeypatch.setenv("DUBITO_CACHE", "off")
    monkeypatch.setattr(selection, "freeze", unfrozen)
    monkeypatch.setattr(selection, "latency_ms", made_up_ms)
    monkeypatch.setattr(selection, "_head_ms", lambda: 1.0)
    monkeypatch.setattr(selection.STOPWATCH, "paces", [1e-4])

    def fit(*sights, blur=0.0, size=None, keeps_size=False, **options):
        models = [
            Pretrained(f"m{i}", Seeing(sees), Framing(32, 32, 32), keeps_size=keeps_size)
            for i, sees in enumerate(sights or [lambda side: True])
        ]
        monkeypatch.setattr(extraction, "load_models", lambda *_: models)
        monkeypatch.setattr(
            selection, "quantized", lambda b: replace(b, graph=b.graph + b"8", blur=blur)
        )
        extract = extraction.Extraction("auto", FitOptions(**options), Silent(), started=0.0)
        return extract(find_images(IMAGES, None), LABELS, size, 6)[0]

    return fit


def chosen(backbone):
    trial = backbone.trials[0]
    assert (trial.height, trial.precision == "int8") == (
        backbone.shape[0],
        backbone.blur is not None,
    )
    return trial.model, trial.height, trial.precision


def test_without_a_budget_a_smaller_size_is_taken_only_at_no_loss(fit, monkeypatch):
    monkeypatch.delattr(selection, "latency_ms")
    assert chosen(fit()) == ("m0", 26, "int8")
    assert chosen(fit(lambda side: side == 32)) == ("m0", 32, "int8")
    assert chosen(fit(keeps_size=True)) == ("m0", 32, "int8")


def test_int8_that_spoils_the_features_loses(fit):
    assert chosen(fit(blur=3.0))[2] == "float32"
    assert chosen(fit(blur=3.0, max_latency_ms=30))[2] == "float32"


def test_a_size_and_a_precision_that_are_asked_for_are_kept(fit):
    assert chosen(fit(size=(20, 20), config=Config(precision="float32"))) == ("m0", 20, "float32")
    assert chosen(fit(blur=3.0, config=Config(precision="int8")))[2] == "int8"


def test_the_best_size_within_the_budget_wins_and_not_the_largest(fit):
    backbone = fit(lambda side: side == 18, max_latency_ms=26)
    assert chosen(backbone) == ("m0", 18, "int8")
    assert {trial.height for trial in backbone.trials} >= {32, 20, 18}
    assert backbone.trials[0].nll < 0.1 < next(t.nll for t in backbone.trials if t.height == 20)


def test_a_size_that_proves_slower_than_expected_gives_way(fit):
    backbone = fit(lambda side: side >= 12, max_latency_ms=11.2)  # 14 is expected at 10.2
    assert chosen(backbone) == ("m0", 12, "int8")


def test_a_size_that_cannot_be_frozen_gives_way(fit, monkeypatch):
    def fussy(model, freeze=selection.freeze):
        if model.framing.height == 26:
            raise InputError("Not at this size.")
        return freeze(model)

    monkeypatch.setattr(selection, "freeze", fussy)
    assert chosen(fit()) == ("m0", 24, "int8")


def test_the_better_of_two_models_wins(fit):
    assert chosen(fit(lambda side: False, lambda side: True, max_latency_ms=26))[0] == "m1"


def test_the_winner_sees_no_image_twice_though_nothing_is_on_disk(fit, monkeypatch):
    seen, features = [], Unfrozen.features
    monkeypatch.setattr(Unfrozen, "features", lambda b, x: seen.append(b.graph) or features(b, x))
    winner = fit(lambda side: False, lambda side: True)
    assert winner.trials[0].nll is not None
    assert seen.count(winner.graph) == len(IMAGES)


def test_a_refusal_names_the_least_budget_that_is_met(fit, tmp_path):
    with pytest.raises(InputError, match=r"m0 at 8 x 8 in int8, alone takes 5\.2 ms") as refusal:
        fit(max_latency_ms=1, checkpoint_dir=tmp_path)
    advice = float(re.search(r"Allow ([\d.]+)", str(refusal.value))[1])
    assert made_up_ms(fit(max_latency_ms=advice, checkpoint_dir=tmp_path)) + 1 <= advice


def test_a_resumed_fit_takes_the_same_backbone_whatever_the_timings(fit, tmp_path, monkeypatch):
    first = fit(max_latency_ms=26, checkpoint_dir=tmp_path)
    monkeypatch.delattr(selection, "latency_ms")
    again = fit(max_latency_ms=26, checkpoint_dir=tmp_path)
    assert (again.digest, again.framing, again.trials) == (
        first.digest,
        first.framing,
        first.trials,
    )


def test_a_time_limit_that_is_over_still_meets_the_budget(fit):
    backbone = fit(max_latency_ms=26, time_limit=1e-9)
    assert made_up_ms(backbone) + 1 <= 26
    assert all(trial.nll is None for trial in backbone.trials)


def test_a_slow_spell_between_two_timings_does_not_lose_the_faster_precision(fit, monkeypatch):
    def in_a_slow_spell_from_the_second(backbone, deadline):
        if backbone.blur is not None:
            selection.STOPWATCH.paces[:] = [1e-4, 3e-4, 3e-4]
        return made_up_ms(backbone) * selection.STOPWATCH.reference_ms / 0.1

    monkeypatch.setattr(selection, "latency_ms", in_a_slow_spell_from_the_second)
    assert chosen(fit(lambda side: True, max_latency_ms=1000))[2] == "int8"


@pytest.mark.parametrize("spell", [[1e-4], [1.3e-4]], ids=["lucky timing", "slower machine"])
def test_a_choice_that_no_longer_fits_gives_way_to_one_that_does(fit, monkeypatch, spell):
    def sees(side):
        return side == 20  # which takes 22 ms

    assert chosen(fit(sees, max_latency_ms=26))[1] == 20
    judge, pace = selection.held_out_nll, [1.0]

    def judged_while_the_machine_slows(*arguments):
        selection.STOPWATCH.paces[:], pace[:] = spell, [1.3]
        return judge(*arguments)

    monkeypatch.setattr(selection, "held_out_nll", judged_while_the_machine_slows)
    monkeypatch.setattr(selection, "latency_ms", lambda b, _: pace[0] * made_up_ms(b))
    backbone = fit(sees, max_latency_ms=26)
    assert 1.3 * made_up_ms(backbone) + 1 <= 26
    assert backbone.trials[0].latency_ms == pytest.approx(1.3 * made_up_ms(backbone))


def test_the_likelihood_is_that_of_fitting_again_without_each_row(monkeypatch):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 5))
    values = features[:, 0] + rng.normal(size=30)
    monkeypatch.setattr(selection, "_PENALTIES", np.array([0.5, 1e6]))
    rows, standard = normalize(features - features.mean(0)), (values - values.mean()) / values.std()
    errors = cross_val_predict(Ridge(0.5), rows, standard, cv=LeaveOneOut()) - standard
    expected = np.log(2 * np.pi * np.mean(errors**2)) / 2 + 0.5
    assert held_out_nll(features, values) == pytest.approx(expected)


@pytest.mark.parametrize("classes", [2, 7])
def test_noise_scores_as_chance_does_and_clusters_as_certainty(classes):
    rng = np.random.default_rng(0)
    labels, noise = np.arange(210) % classes, rng.normal(size=(210, 300))
    assert held_out_nll(noise, labels) == pytest.approx(np.log(classes), abs=0.05)
    assert separation(noise, labels) == pytest.approx(0.5, abs=0.1)
    clusters = noise + rng.normal(size=(classes, 300))[labels]
    assert held_out_nll(clusters, labels) < 0.01
    assert separation(clusters, labels) > 0.99


def test_distortion_ignores_a_common_shift():
    features = np.random.default_rng(0).normal(size=(20, 4))
    assert distortion(features + 5, features) == pytest.approx(0, abs=1e-12)
    assert distortion(features / 2, features) == pytest.approx(0.25)
