import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy import special

from dubito.errors import DubitoWarning, InputError
from dubito.runtime.calibrating import recalibrated

pytestmark = pytest.mark.filterwarnings("error")

LAST_COLUMNS = ["novelty_score", "novelty", "novelty_columns", "decision"]


@pytest.fixture(scope="module")
def fresh(people):
    return people(5000, seed=2)


def test_a_classifiers_columns_agree_with_its_other_answers(classifier, fresh):
    table = fresh[0].set_axis(range(5000, 0, -1))
    answers = classifier.assess(table, probabilities=True)
    first = ["prediction", "confidence", "aleatoric", "epistemic", "prediction_set"]
    assert list(answers) == [*first, *LAST_COLUMNS, "p_no", "p_yes"]
    assert answers.index.equals(table.index)
    assert (answers.prediction == classifier.predict(table)).all()
    assert np.array_equal(answers[["p_no", "p_yes"]], classifier.probabilities(table))
    assert set(answers.prediction_set) == {("no",), ("yes",), ("no", "yes")}
    close = np.where(answers.confidence <= 2 / 3, "refer", "accept")
    assert (answers.decision == np.where(answers.novelty > 0.95, "unfamiliar", close)).all()


def test_a_close_call_is_referred_at_any_coverage_unless_a_limit_decides(classifier, fresh):
    answers = classifier.assess(fresh[0], coverage=0.5, false_alarm=0)
    assert set(answers.prediction_set.map(len)) == {1}
    assert ((answers.decision == "refer") == (answers.confidence <= 2 / 3)).all()
    assert set(classifier.assess(fresh[0], max_error=0.7, false_alarm=0).decision) == {"accept"}
    stated = float(classifier.acceptance(false_alarm=0).split()[3].rstrip("%")) / 100
    assert stated == pytest.approx((answers.decision == "accept").mean(), abs=0.03)


def test_a_regressors_columns_agree_with_its_other_answers(regressor, fresh):
    answers = regressor.assess(fresh[0])
    first = ["prediction", "std", "aleatoric_std", "epistemic_std", "lower", "upper"]
    assert list(answers) == first + LAST_COLUMNS
    assert np.array_equal(answers[["prediction", "std"]].T, regressor.mean_and_std(fresh[0]))
    assert np.array_equal(answers[["lower", "upper"]], regressor.interval(fresh[0]))


def test_uncalibrated_probabilities_are_the_networks_own(fit, people):
    table, labels, _ = people(200, seed=0)
    model = fit(table, labels, boldness=3, calibrate_spread=False)
    is_near = model.network.domain.region.remoteness(model.schema.encode(table)) == 0
    assert is_near.mean() > 0.97  # an extreme row falls back a little
    logits = model.network.run(model.schema.encode(table := table[is_near]))[0].outputs
    assert model.probabilities(table) == pytest.approx(special.softmax(logits, 2).mean(0), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("column", "score", "limit"), [(1, "ece", 0.03), (2, "tce", 0.03)])
def test_calibration_repairs_an_overconfident_network(
    fit, people, fresh, column, score, limit, evaluate
):
    train = people(3000, seed=1)
    raw, calibrated = (
        evaluate(
            fit(train[0], train[column], boldness=3, calibrate_spread=calibrate),
            fresh[0],
            fresh[column],
        )
        for calibrate in (False, True)
    )
    assert calibrated[score] < limit < raw[score] / 2
    assert calibrated["nll"] < raw["nll"] - 0.1


def test_sample_weights_steer_the_calibration(fit, people):
    table, _, values = people(1000, seed=0)
    noisy = np.arange(1000) % 2 == 0
    values += 20 * noisy * np.random.default_rng(7).normal(size=1000)
    quiet, loud = (fit(table, values, sample_weight=1 + 99 * rows) for rows in (~noisy, noisy))
    assert loud.task.temperature > 2 * quiet.task.temperature


@pytest.mark.parametrize("coverage", [0.85, 0.9, 0.98])
def test_coverage_can_be_changed_after_the_fit(classifier, regressor, fresh, coverage, evaluate):
    for model, y in ((classifier, fresh[1]), (regressor, fresh[2])):
        found = evaluate(model, fresh[0], y, coverage=coverage)["coverage"]
        assert found == pytest.approx(coverage, abs=0.025)


def test_no_set_is_empty(classifier, fresh):
    answers = classifier.assess(fresh[0], coverage=0.05)
    assert list(answers.prediction_set) == [(label,) for label in answers.prediction]


def test_max_error_holds_on_new_rows(classifier, fresh, evaluate):
    plain, limited = (evaluate(classifier, *fresh[:2], max_error=e) for e in (None, 0.07))
    assert limited["accepted_error"] < 0.07 < plain["accepted_error"]
    promised = float(classifier.acceptance(max_error=0.07).split()[3].rstrip("%")) / 100
    assert limited["accepted"] == pytest.approx(promised, abs=0.04)
    assert promised > 0.1


def test_an_unreachable_max_error_accepts_nothing(classifier, fresh):
    assert "cannot be met" in classifier.acceptance(max_error=1e-4)
    with pytest.warns(DubitoWarning, match="cannot be met"):
        assert "accept" not in set(classifier.assess(fresh[0], max_error=1e-4).decision)


def test_max_width_refers_wide_intervals(skewed_regressor, fresh):
    widths = np.diff(skewed_regressor.interval(fresh[0]))[:, 0]
    limit = np.median(widths)
    answers = skewed_regressor.assess(fresh[0], max_width=limit, false_alarm=0)
    assert (answers.decision == np.where(widths > limit, "refer", "accept")).all()
    sentence = skewed_regressor.acceptance(max_width=limit, false_alarm=0)
    assert 45 < float(sentence.split()[3].rstrip("%")) < 55
    assert "cannot be met" in skewed_regressor.acceptance(max_width=1e-3)
    with pytest.warns(DubitoWarning, match="cannot be met"):
        skewed_regressor.assess(fresh[0], max_width=1e-3)


def test_about_false_alarm_of_ordinary_rows_are_unfamiliar(model, fresh):
    answers = model.assess(fresh[0])
    assert 0.03 < (answers.decision == "unfamiliar").mean() < 0.07
    assert set(answers.novelty_columns[answers.decision != "unfamiliar"]) == {()}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"height": 1.7}, {"height"}),
        ({"age": 400}, {"age"}),
        ({"age": np.nan}, {"age"}),
        ({"city": "Quito"}, {"city"}),
        ({"height": 185, "weight": 55}, {"height", "weight"}),
    ],
)
def test_a_strange_row_is_unfamiliar_and_its_columns_are_named(model, change, named):
    ordinary = {"height": 170, "weight": 70, "age": 45, "city": "Lyon"}
    answers = model.assess(pd.DataFrame([ordinary, ordinary | change]))
    assert list(answers.decision == "unfamiliar") == [False, True]
    assert set(answers.novelty_columns[1]) == named


@pytest.mark.parametrize("add", [False, True])
def test_fresh_targets_beyond_the_bounds_are_warned_of(regressor, people, add):
    bounded = replace(regressor, task=replace(regressor.task, bounds=(0.0, None)))
    table, _, values = people(1000, 3)
    with pytest.warns(DubitoWarning, match="at least 0, and 1 of the 1,000 targets"):
        recalibrated(bounded, bounded.labelled(table, np.r_[-1, values[1:]])[0], add=add)


def test_recalibration_follows_a_drift(regressor, people, evaluate):
    def drifted(rows, seed):
        table, _, values = people(rows, seed)
        rng = np.random.default_rng(seed + 100)
        return table.assign(weight=table.weight + 5), values + rng.normal(0, 10, rows)

    with pytest.warns(DubitoWarning, match="look unfamiliar.*mostly in 'weight'"):
        updated, later = (
            recalibrated(regressor, regressor.labelled(*drifted(2000, 3))[0]),
            drifted(3000, 4),
        )
    before, after = evaluate(regressor, *later), evaluate(updated, *later)
    assert before["coverage"] < 0.7
    assert before["unfamiliar"] > 0.2
    assert after["coverage"] == pytest.approx(0.9, abs=0.025)
    assert after["unfamiliar"] == pytest.approx(0.05, abs=0.02)
    assert after["tce"] < 0.03 < before["tce"]
    assert updated.predict(later[0]) == pytest.approx(regressor.predict(later[0]))


def test_evaluate_leaves_out_rows_without_a_target_and_undefined_scores(
    classifier, fresh, evaluate
):
    table, labels = fresh[0][:200], fresh[1][:200]
    with pytest.warns(DubitoWarning, match="of the 200 rows have no target, and are left out"):
        scores = evaluate(classifier, table, np.where(labels == "yes", labels, None))
    assert scores == evaluate(classifier, table[labels == "yes"], labels[labels == "yes"])
    assert "auroc" not in scores


def test_evaluate_with_foreign_rows_and_a_positive_label(classifier, fresh, evaluate):
    table, labels, _ = fresh
    scores = evaluate(classifier, table, labels, ood=table.assign(age=900), positive_label="no")
    said, true = classifier.predict(table) == "no", labels == "no"
    assert scores["f1"] == pytest.approx(2 * (said & true).sum() / (said.sum() + true.sum()))
    assert scores["nll"] == pytest.approx(-classifier.log_likelihood(table, labels).mean())
    assert scores["ood_auroc"] > 0.999
    assert (scores["ood_fpr_at_95"], scores["ood_unfamiliar"]) == (0, 1)


def test_an_answer_does_not_depend_on_batch_order_thread_or_pickling(model, fresh):
    table = fresh[0]
    whole, copy = model.assess(table), pickle.loads(pickle.dumps(model))
    batches = [table[:1], table[4090:4103], table[::-7], table[:0]]
    with ThreadPoolExecutor(4) as pool:
        for batch, answers in zip(batches, pool.map(copy.assess, batches), strict=True):
            expected = whole.loc[batch.index]
            assert_frame_equal(
                answers, expected, rtol=1e-12, atol=1e-14, check_dtype=len(batch) > 0
            )


def test_a_lone_row_gets_every_bit_that_it_gets_in_a_batch(model, fresh):
    table = fresh[0][:45].copy()
    table["height"] *= np.geomspace(1, 3, len(table))  # so that some rows fall back
    alone = pd.concat([model.assess(row) for row in table.to_dict("records")], ignore_index=True)
    assert_frame_equal(alone, model.assess(table).reset_index(drop=True), check_exact=True)


def test_one_seed_gives_one_model(fit, people):
    table, labels, _ = people(300, seed=0)
    assert_frame_equal(fit(table, labels).assess(table), fit(table, labels).assess(table))


def test_wild_inputs_give_finite_answers(model):
    wild = [np.inf, -np.inf, 1e300, np.nan]
    answers = model.assess(
        pd.DataFrame({"height": wild, "weight": wild, "age": wild, "city": None})
    )
    assert np.isfinite(answers.select_dtypes("number")).all(axis=None)
    assert set(answers.decision) == {"unfamiliar"}


@pytest.mark.parametrize("folds", [True, False])
@pytest.mark.parametrize("column", [1, 2])
def test_eight_rows_work_with_warnings(fit, people, fresh, column, folds):
    train = people(8, seed=3)
    with pytest.warns(DubitoWarning) as caught:
        answers = fit(train[0], train[column], folds=folds).assess(fresh[0])
    assert {str(warning.message).split("=")[0] for warning in caught} == {"coverage", "false_alarm"}
    assert np.isfinite(answers.select_dtypes("number")).all(axis=None)


@pytest.mark.slow
def test_memory_does_not_grow_with_rows_times_components(regressor, people):
    class Repeated(type(regressor.network)):
        def trace(self, table, outputs):
            components, features = regressor.network.trace(table, outputs)
            outputs = np.repeat(components.outputs, 50, axis=0)
            return replace(components, outputs=outputs, weights=self.component_weights), features

    model = replace(regressor, network=Repeated(b"", np.full(200, 1 / 200), 4))
    table = people(40_000, seed=5)[0]
    tracemalloc.start()
    model.assess(table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(table) * 200 * 8 / 2


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("classifier", {"max_width": 1}),
        ("classifier", {"max_error": 2}),
        ("classifier", {"coverage": 90}),
        ("classifier", {"false_alarm": "0.1"}),
        ("regressor", {"max_error": 0.1}),
        ("regressor", {"per_class": True}),
        ("regressor", {"max_width": np.nan}),
    ],
)
def test_a_bad_option_is_named(request, fresh, name, option):
    with pytest.raises(InputError, match=next(iter(option))):
        request.getfixturevalue(name).assess(fresh[0][:3], **option)


def test_other_misuse_is_refused(classifier, regressor, fresh, evaluate):
    table, labels, _ = fresh
    with pytest.raises(InputError, match="no class probabilities"):
        regressor.probabilities(table)
    with pytest.raises(InputError, match="no mean or interval"):
        classifier.interval(table)
    with pytest.raises(InputError, match="one target for each row"):
        classifier.log_likelihood(table, labels[:5])
    with pytest.raises(InputError, match="'maybe' is not a class"):
        evaluate(classifier, table, labels, positive_label="maybe")
