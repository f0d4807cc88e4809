"""The user's own estimators in the teacher of `auto`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression

import dubito
from dubito import Config, InputError

pytestmark = pytest.mark.slow

BRIEFLY = {"config": Config(epochs=10, members=2), "n_jobs": 1, "random_state": 0}
RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(900, 200, 300), "city": RNG.choice([*"abc"], 300)})


def truth(rows):
    return np.exp(rows["size"].to_numpy() / 300) * np.where(rows["city"] == "a", 3, 1)


class Oracle(BaseEstimator):
    """Works only on the table's own columns, and notes the rows that it was fitted on."""

    fits = []  # noqa: RUF012

    def fit(self, X, y, sample_weight=None):
        self.fits.append((X, y, sample_weight))

    def predict(self, X):
        return truth(X)


def test_a_teacher_gets_each_folds_rows_as_the_user_gave_them(tmp_path):
    y, weights = truth(X) * RNG.lognormal(0, 0.02, 300), RNG.choice([1.0, 3.0], 300)
    model = dubito.Regressor(teachers=[Oracle()], checkpoint_dir=tmp_path, **BRIEFLY)
    parts = model.fit(X, y, weights).search_results_.set_index("architecture")
    assert parts.loc["Oracle 1", "share"] > 0.5
    frames, targets, given = zip(*Oracle.fits, strict=True)
    order = np.argsort(np.concatenate(targets))  # two folds train on each row once
    np.testing.assert_allclose(np.concatenate(targets)[order], np.sort(y))
    np.testing.assert_allclose(truth(pd.concat(frames))[order], truth(X)[y.argsort()], rtol=1e-5)
    np.testing.assert_allclose(np.concatenate(given)[order], weights[y.argsort()] / weights.mean())
    with pytest.raises(InputError, match="made with other teachers"):
        model.set_params(teachers=()).fit(X, y, weights)


def test_one_that_refuses_categories_gets_numbers():
    y = np.where(truth(X) > 30, "dear", "cheap")
    teacher = LogisticRegression(C=100, class_weight={"dear": 1, "cheap": 1})
    model = dubito.Classifier(teachers=[teacher], **BRIEFLY).fit(X, y)
    parts = model.search_results_.set_index("architecture")
    assert parts.loc["LogisticRegression 1", "nll"] < 0.15
    assert any("one-hot categories" in note for note in model._model.record.notes)
    assert not hasattr(teacher, "coef_")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"teachers": LinearRegression()}, "list of scikit-learn estimators"),
        ({"teachers": [LinearRegression()], "method": "dun"}, "method 'auto' on a table"),
        ({"teachers": [LinearRegression()]}, "needs predict_proba"),
        ({"teachers": [FrozenEstimator(LogisticRegression())]}, "cannot be fitted again"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no use for")
def test_a_teacher_that_cannot_serve_is_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        dubito.Classifier(**BRIEFLY, **options).fit(X, truth(X) > 30)
