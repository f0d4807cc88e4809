import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

USUAL = {"height": 170.0, "weight": 70.0, "age": 45.0, "city": "Lyon"}


def reason(model, options=None, **cells):
    return model.assess(pd.DataFrame([USUAL | cells]), reasons=True, **options or {})["reason"][0]


def test_a_far_value_is_given_with_the_ends_of_training(regressor, people):
    ages = np.sort(people(3000, seed=1)[0]["age"])
    said = re.fullmatch(r"age is 2,590; training saw (\S+) to (\S+)", reason(regressor, age=2590))
    assert ages[2] < float(said[1]) < ages[9] < ages[-10] < float(said[2]) < ages[-3]
    assert reason(regressor, age="2590") == reason(regressor, age=2590)
    assert reason(regressor) == ""


@pytest.mark.parametrize(
    ("cells", "sentence"),
    [
        ({"city": "Oslo"}, "city is 'Oslo'; training saw no such value"),
        ({"age": None}, "age is missing; training saw no gap there"),
        (
            {"height": 185, "weight": 55},
            r"(\w+ is \d+ \(usually .* to .*\)( and )?){2}, .* together",
        ),
    ],
)
def test_each_kind_of_strangeness_has_its_words(regressor, cells, sentence):
    assert re.fullmatch(sentence, reason(regressor, **cells))


def test_a_referral_names_its_rule(classifier, regressor):
    assert reason(classifier).startswith("the label could be 'no' or 'yes', with 5")
    assert reason(classifier, {"refer_cost": 0.1}).endswith("against 0.1 for a referral")
    assert reason(classifier, {"coverage": 0.5, "max_error": 0.1}).endswith("errors under 10%")
    (lower, upper), *_ = regressor.interval(pd.DataFrame([USUAL]))
    with pytest.warns(UserWarning, match="cannot be met"):
        found = reason(regressor, {"max_width": 2})
    assert found == f"the interval from {lower:.4g} to {upper:.4g} is wider than 2"


def test_a_model_of_format_1_names_the_value_without_a_range(regressor):
    assert reason(replace(regressor, profile=None), age=2590).startswith("age is 2,590, which")
