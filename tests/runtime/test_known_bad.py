"""Examples that must be refused teach the detector, on a table around the stand-in network."""

import numpy as np
import pytest

from dubito import Classifier
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.runtime.file import load_model, save_model


def is_forged(table):
    """No value is far out, but the age follows the height, on two sides of the middle."""
    height, age = (table["height"] - 170) / 10, (table["age"] - 45) / 10
    return (height * age > 1) & (abs(height - age) < 0.4) & (abs(age) < 1.6)


def forged(people, rows, seed):
    table = people(60 * rows, seed)[0]
    return table[is_forged(table)].head(rows)


def flagged(model, rows):
    return (model.assess(rows)["decision"] == "unfamiliar").mean()


@pytest.fixture(scope="module", params=[True, False], ids=["folds", "one part"])
def taught(request, fit, people):
    table, labels, _ = people(4000, seed=1)
    genuine = ~is_forged(table)
    examples = forged(people, 80, seed=2)
    return fit(table[genuine], labels[genuine], folds=request.param, unfamiliar=examples)


def test_new_rows_of_that_kind_are_caught_as_often_as_the_fit_says(taught, classifier, people):
    new = forged(people, 300, seed=3)
    assert flagged(classifier, new) < 0.1
    assert flagged(taught, new) > 0.75
    said = taught.held_out_scores["known_bad_caught"]
    assert said == pytest.approx(flagged(taught, new), abs=0.15)
    assert "known_bad_caught" not in classifier.held_out_scores


def test_false_alarms_hold_and_other_faults_are_still_found(taught, people):
    table = people(4000, seed=4)[0]
    genuine = table[~is_forged(table)]
    assert 0.025 < flagged(taught, genuine) < 0.07
    assert flagged(taught, genuine.assign(height=1.7)) == 1
    assert taught.target.classes.tolist() == ["no", "yes"]


def test_the_reason_names_the_examples_and_a_file_keeps_them(taught, people, tmp_path):
    save_model(taught, tmp_path / "taught.dubito")
    new = forged(people, 50, seed=3)
    answers = load_model(tmp_path / "taught.dubito").assess(new, reasons=True)
    np.testing.assert_array_equal(answers["novelty_score"], taught.assess(new)["novelty_score"])
    reasons = answers["reason"][answers["decision"] == "unfamiliar"]
    assert reasons.str.startswith("the row resembles the examples").mean() > 0.9


def test_examples_that_are_ordinary_are_not_claimed_as_caught(fit, people):
    table, labels, _ = people(1000, seed=1)
    model = fit(table, labels, unfamiliar=people(200, seed=2)[0])
    assert model.held_out_scores["known_bad_caught"] < 0.12
    assert flagged(model, people(2000, seed=3)[0]) < 0.075


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda table: table.head(0), "At least 2 different"),
        (lambda table: table.iloc[[0, 0, 0]], "At least 2 different"),
        (lambda table: table.drop(columns="age"), "In the unfamiliar examples: .*'age'"),
    ],
)
def test_unusable_examples_are_refused_before_training(people, spoil, words):
    table, labels, _ = people(50, seed=1)
    with pytest.raises(InputError, match=words):
        TrainingSet.prepare(table, labels, target_type=Labels).with_unfamiliar(spoil(table))


def test_an_array_of_examples_must_have_the_columns_of_the_fit():
    X = np.random.default_rng(0).normal(size=(50, 3))
    with pytest.raises(
        InputError, match="unfamiliar has 3 features, but Classifier is expecting 2"
    ):
        Classifier().fit(X[:, 1:], X[:, 1] > 0, unfamiliar=X)
