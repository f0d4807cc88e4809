"""Coverage and novelty over repeated splits of public tables."""

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.slow

TABLES = {
    "loan": ("tables/loan.csv", ",", 12),
    "heart": ("tables/heart-cleveland.csv", ",", 12),
    "bank": ("tables/bank.csv", ";", 3),
    "concrete": ("uci/concrete.csv", ",", 8),
}


@pytest.fixture(scope="module")
def splits(data_dir, fit):
    """For each table, some (model, test inputs, test targets)."""

    def split(path, separator, seed):
        table = pd.read_csv(data_dir / path, sep=separator, na_values="?")
        X, y = table.iloc[:, :-1], table.iloc[:, -1]
        y = y > 0 if y.name == "num" else y
        test = np.random.default_rng(seed).random(len(X)) < 0.3
        return fit(X[~test], y[~test], boldness=2, seed=seed), X[test], y[test]

    return {
        name: [split(path, separator, seed) for seed in range(repeats)]
        for name, (path, separator, repeats) in TABLES.items()
    }


def mean_scores(evaluate, splits, **options):
    return pd.DataFrame([evaluate(model, X, y, **options) for model, X, y in splits]).mean()


@pytest.mark.parametrize("name", TABLES)
def test_coverage_and_false_alarms(splits, name, evaluate):
    scores = mean_scores(evaluate, splits[name])
    assert 0.88 <= scores["coverage"] <= max(0.94, scores.get("accuracy", 0))
    assert 0.02 <= scores["unfamiliar"] <= 0.06


def test_per_class_coverage_holds_for_the_rare_class(splits, evaluate):
    scores = mean_scores(evaluate, splits["bank"], per_class=True)
    assert 0.87 <= scores["coverage_yes"] <= 0.95
    assert scores["coverage_no"] >= 0.87
    model, X, y = splits["bank"][0]
    assert np.mean(["yes" in labels for labels in model.assess(X[y == "yes"]).prediction_set]) < 0.6


def test_a_wrong_unit_is_flagged_and_named(splits):
    model, X, _ = splits["concrete"][0]
    answers = model.assess(X.assign(cement=1000 * X.cement))
    assert (answers.decision == "unfamiliar").mean() >= 0.95
    assert np.mean([names == ("cement",) for names in answers.novelty_columns]) >= 0.95


def test_shuffled_columns_are_flagged(splits, evaluate):
    rng = np.random.default_rng(0)
    for model, X, y in splits["concrete"]:
        assert evaluate(model, X, y, ood=X.apply(rng.permutation))["ood_unfamiliar"] >= 0.6
