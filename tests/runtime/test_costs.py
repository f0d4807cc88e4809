import numpy as np
import pandas as pd
import pytest

from dubito.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def rows(people):
    return people(2000, seed=2)[:2]


def test_two_labels_are_cut_at_the_ratio_of_their_costs(classifier, rows, evaluate):
    X, y = rows
    p = classifier.probabilities(X)[:, 1]
    answers = classifier.assess(X, costs={"yes": 8, "no": 1})
    called = p > 1 / 9
    assert (answers["prediction"] == np.where(called, "yes", "no")).all()
    assert (classifier.predict(X, {"yes": 8}) == answers["prediction"]).all()
    np.testing.assert_allclose(answers["expected_cost"], np.minimum(8 * p, 1 - p), atol=1e-12)
    np.testing.assert_allclose(answers["confidence"], np.where(called, p, 1 - p), atol=1e-12)
    plain = classifier.assess(X)
    assert "expected_cost" not in plain
    assert answers[["prediction_set", "decision"]].equals(plain[["prediction_set", "decision"]])
    scores = evaluate(classifier, X, y, costs={"yes": 8})
    assert scores["cost"] == pytest.approx(np.mean(np.where(y == "yes", 8 * ~called, called)))
    assert scores["accuracy"] == pytest.approx(np.mean(called == (y == "yes")))


def test_a_row_is_referred_when_that_is_cheaper(classifier, rows, evaluate):
    X, y = rows
    options = {"costs": {"yes": 8}, "refer_cost": 0.4}
    p, answers = classifier.probabilities(X)[:, 1], classifier.assess(X, **options)
    familiar = answers["decision"] != "unfamiliar"
    assert ((answers["decision"] == "refer") == (familiar & (p > 0.05) & (p < 0.6))).all()
    paid = np.where(y == "yes", 8, 1) * (answers["prediction"] != y)
    paid[answers["decision"] != "accept"] = np.nan
    scores = evaluate(classifier, X, y, **options)
    assert scores["cost_with_referrals"] == pytest.approx(paid.fillna(0.4).mean())
    assert scores["cost_with_referrals"] < scores["cost"]
    assert "with referrals" in classifier.acceptance(**options)


def test_a_price_of_referral_alone_counts_each_mistake_as_one(classifier, rows):
    answers = classifier.assess(rows[0], refer_cost=0.2, false_alarm=0)
    assert ((answers["decision"] == "refer") == (answers["confidence"] < 0.8)).all()


def test_a_table_of_costs_is_read_by_its_labels(fit, people):
    X, _, values = people(600, seed=0)
    model = fit(X, np.array(["low", "mid", "top"])[np.digitize(values, [95, 110])])
    costs = pd.DataFrame(
        [[9, 0.5, 2], [0, 4, 1], [1, 3, 0]], ["top", "low", "mid"], ["low", "top", "mid"]
    )
    chances = pd.DataFrame(model.probabilities(X), columns=model.target.classes)
    answers = model.assess(X, costs=costs)
    assert answers["prediction"].tolist() == (chances @ costs).idxmin(axis=1).tolist()
    alone = model.assess(X[7:8], costs=costs)
    assert alone["expected_cost"].item() == answers["expected_cost"][7]


def test_the_limit_on_errors_is_about_the_decided_labels(classifier, rows, evaluate):
    scores = evaluate(classifier, *rows, costs={"yes": 8}, refer_cost=5, max_error=0.1)
    assert scores["accepted"] > 0.3
    assert scores["accepted_error"] < 0.1 < 1 - scores["accuracy"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"costs": {"maybe": 2}}, "'maybe' is not a class. Choose from 'no', 'yes'"),
        ({"costs": {"yes": -1}}, "cannot be negative"),
        ({"costs": {"yes": np.nan}}, "missing"),
        ({"costs": {"yes": "8"}}, "Give a number"),
        ({"costs": {"yes": 0, "no": 0}}, "costs the same"),
        ({"costs": ((0, -1), (1, 0))}, "cannot be negative"),
        ({"costs": 8}, "Give the cost of mistaking"),
        ({"costs": pd.Series([1, 2], ["no", "no"])}, "'no' twice"),
        ({"costs": pd.DataFrame({"no": [0, 1]}, ["no", "yes"])}, "a column for each"),
        ({"refer_cost": -1}, "refer_cost is -1"),
    ],
)
def test_bad_costs_are_refused(classifier, options, words):
    with pytest.raises(InputError, match=words):
        classifier.acceptance(**options)


def test_a_regressor_takes_no_costs(regressor):
    with pytest.raises(InputError, match="for classifiers"):
        regressor.acceptance(refer_cost=1)
