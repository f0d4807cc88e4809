"""A network that came trained may have learnt the rows of the fit, so those cannot calibrate it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import dubito
from dubito import Config, DubitoWarning, InputError

pytestmark = pytest.mark.slow


def adapting(module):
    few = {"config": Config(epochs=3), "false_alarm": 0.2}  # 150 rows allow no lower rate
    return dubito.Classifier(method="laplace", network=module, random_state=0, **few)


def coverage(model, x, y):
    sets = model.assess(x)["prediction_set"]
    return np.mean([label in chosen for label, chosen in zip(y.tolist(), sets, strict=True)])


def reset(layers):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for layer in layers:
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()


def test_it_predicts_but_gives_no_set_until_it_is_calibrated(noisy_classes, tmp_path):
    module, seen, unseen, (x, y) = noisy_classes
    with pytest.warns(DubitoWarning, match="came trained.*calibration="):
        fitted = adapting(module).fit(*seen)
    fitted.save(tmp_path / "model.dubito")
    for model in (fitted, dubito.load(tmp_path / "model.dubito")):
        assert model.score(x, y) > 0.55
        assert not model.held_out_scores_
        with pytest.raises(InputError, match="no set, interval or decision"):
            model.assess(x)
        with pytest.raises(InputError, match="no set, interval or decision"):
            model.export_onnx(tmp_path / "model.onnx")
        assert 0.86 < coverage(model.calibrate(*unseen), x, y) < 0.94


def test_fresh_rows_calibrate_a_fit_on_rows_that_it_has_learnt(noisy_classes):
    module, seen, unseen, test = noisy_classes
    model = adapting(module).fit(*seen, calibration=TensorDataset(*unseen))
    assert 0.86 < coverage(model, *test) < 0.94
    with pytest.raises(InputError, match="rows of the fit"):
        adapting(module).fit(*seen, calibration=seen)


def test_rows_that_it_has_never_seen_can_be_split(noisy_classes):
    module, _, unseen, test = noisy_classes
    assert 0.84 < coverage(adapting(module).fit(*unseen, calibration="split"), *test) < 0.96


@pytest.mark.filterwarnings("ignore:.*hardly ever predicted")
def test_a_new_head_on_a_trained_trunk_counts_as_trained(noisy_classes):
    module, seen, _, (x, _) = noisy_classes
    module = copy.deepcopy(module)
    reset(module[-1:])
    with pytest.warns(DubitoWarning, match="came trained"):
        model = adapting(module).fit(*seen)
    with pytest.raises(InputError, match="no set, interval or decision"):
        model.assess(x)


def test_an_untrained_module_needs_no_other_rows(noisy_classes):
    module, _, unseen, test = noisy_classes
    module = copy.deepcopy(module)
    reset(module)
    assert 0.84 < coverage(adapting(module).fit(*unseen), *test) < 0.96
