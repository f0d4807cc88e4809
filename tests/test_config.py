import json

import numpy as np
import pytest

from dubito.config import Config, FitOptions
from dubito.errors import InputError


@pytest.mark.parametrize(
    "setting",
    [
        {"widths": []},
        {"widths": 2},
        {"activations": "relu"},
        {"activations": ["tanh"]},
        {"epochs": 1.5},
        {"epochs": True},
        {"learning_rate": float("nan")},
        {"dropout": 1},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} must be"):
        Config(**setting)


@pytest.mark.parametrize("option", [{"method": "best"}, {"coverage": 90}, {"time_limit": 0}])
def test_a_bad_option_is_named(option):
    with pytest.raises(InputError, match=f"{next(iter(option))} must be"):
        FitOptions(**option)


def test_a_config_survives_json():
    config = Config(widths=[1, np.float32(2)], epochs=np.int64(3))
    assert Config.from_json(json.loads(json.dumps(config.to_json()))) == config


def test_toml(tmp_path):
    path = tmp_path / "config.toml"
    with pytest.raises(InputError, match="Cannot read"):
        Config.from_toml(path)
    for text, message in (("depth = 3", "no setting 'depth'"), ("max_depth: 3", "not TOML")):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            Config.from_toml(path)
    path.write_text('max_depth = 3\nactivations = ["elu"]')
    assert Config.from_toml(path) == Config(max_depth=3, activations=("elu",))
