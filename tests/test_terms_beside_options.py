"""Texts and long categories beside groups, monotone effects and `always_familiar`."""

import numpy as np
import pandas as pd

from dubito.data.targets import Quantity
from dubito.data.training import TrainingSet
from dubito.predictive.domain import Familiar
from dubito.review.effects import partial_dependence

ROWS = np.arange(1200)
X = pd.DataFrame(
    {
        "note": [f"the parcel came on day {i // 4}" for i in ROWS],
        "shop": [f"S{i % 300}" for i in ROWS],
        "size": ROWS % 7 / 2,
    }
)


def prepared(**given):
    return TrainingSet.prepare(X, ROWS / 3, target_type=Quantity, **given)


def test_groups_reach_the_text():
    (text,) = prepared(groups=ROWS // 4).schema.texts
    assert sorted(text.terms[0]) == ["came", "day", "on", "parcel", "the"]


def test_a_monotone_effect_leaves_a_text_its_components():
    plain, stated = (
        prepared(column_types={"note": "text"}, monotone=monotone).inputs.layout.terms.axes
        for monotone in (None, {"size": 1})
    )
    np.testing.assert_array_equal(stated, plain)


def test_a_rare_level_goes_when_its_code_is_replaced():
    data = prepared(column_types={"note": "ignore"}).with_familiar(["shop"])
    table, schema = data.inputs, data.schema
    assert table.terms.any()
    assert not Familiar.fit(table, ROWS, schema).blanked(table).terms.any()
    (effect,) = partial_dependence(table, schema, ["shop"], lambda rows: rows.terms.sum())
    assert not effect.answers.any()
