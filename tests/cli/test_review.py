import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dubito

FORMAT_1 = Path(__file__).parents[1] / "formats" / "1"


def test_costs_are_pairs_or_a_file(run, classifier, new_loans, tmp_path):
    (tmp_path / "costs.csv").write_text("true,repaid,default\ndefault,8,0\nrepaid,0,1\n")
    model, rows = dubito.load(classifier), pd.read_csv(new_loans)
    expected = model.assess(rows, costs={"default": 8}, refer_cost=0.5)
    assert (expected["prediction"] != model.predict(rows)).any()
    for costs in (["default=8,repaid=1"], ["repaid=1", "default=8"], [tmp_path / "costs.csv"]):
        flags = [word for cost in costs for word in ("--costs", cost)]
        found = run("predict", classifier, new_loans, *flags, "--refer-cost", 0.5).table()
        for column in ("prediction", "expected_cost", "decision"):
            assert found[column].tolist() == expected[column].tolist()


@pytest.mark.parametrize(
    ("costs", "words"),
    [
        ("default", "LABEL=COST"),
        ("default=x", "LABEL=COST"),
        ("default=-1", "negative"),
        ("bad=8", "'bad'"),
    ],
)
def test_bad_costs_are_refused(run, classifier, new_loans, costs, words):
    run("predict", classifier, new_loans, "--costs", costs).assert_refused(words)


def test_reasons_are_given_for_just_the_rows_that_are_not_accepted(run, classifier, new_loans):
    answers = run("predict", classifier, new_loans, "--reasons").table()
    assert ((answers["reason"].fillna("") == "") == (answers["decision"] == "accept")).all()


def test_the_parts_sum_to_the_probability_of_the_label(run, classifier, new_loans):
    parts = run("explain", classifier, new_loans).table()
    answers = run("predict", classifier, new_loans).table()
    assert list(parts) == ["label", "base", "income", "age", "region", "loan_id"]
    assert parts["label"].equals(answers["prediction"])
    np.testing.assert_allclose(parts.sum(axis=1, numeric_only=True), answers["confidence"])
    parts = run("explain", classifier, new_loans, "--label", "default").table()
    np.testing.assert_allclose(parts.sum(axis=1, numeric_only=True), answers["p_default"])


def test_drift_gives_a_scheduler_its_exit_status(run, classifier, new_loans, tmp_path):
    ordinary = run("drift", classifier, new_loans, "--fail-on-drift")
    assert (ordinary.status, ordinary.out.splitlines()[-1]) == (0, "Nothing has drifted.")
    rows, moved = pd.read_csv(new_loans), tmp_path / "moved.csv"
    rows.assign(age=rows["age"] * 1.6).to_csv(moved, index=False)
    assert run("drift", classifier, moved).status == 0
    outcome = run("drift", classifier, moved, "--fail-on-drift", "--json")
    assert outcome.status == 3
    assert {"age"} == set(json.loads(outcome.out)["drifted"]) - {"prediction", "novelty"}
    rows[:5].to_csv(moved, index=False)
    run("drift", classifier, moved).assert_refused("5 rows is too small")


def test_the_model_remembers_its_positive_label(run, loans, new_loans, classifier, fast, tmp_path):
    model = tmp_path / "model.dubito"
    fitted = run(
        "fit", loans, "--target", "status", "-o", model, "--positive-label", "default", *fast
    )
    shown = json.loads(run("show", model, "--json").out)
    printed = next(line.split()[1] for line in fitted.err.splitlines() if line.startswith("  f1"))
    assert shown["positive_label"] == "default"
    assert shown["held_out_scores"]["f1"] == pytest.approx(float(printed), abs=1e-4)
    assert shown["baseline_scores"]

    def f1(model, *flags):
        return json.loads(run("evaluate", model, new_loans, "--json", *flags).out)["f1"]

    assert f1(model) == f1(classifier, "--positive-label", "default") != f1(classifier)
    run("calibrate", model, new_loans, "-o", model)
    assert dubito.load(model).held_out_scores_["f1"] == pytest.approx(f1(model))


def test_evaluate_scores_subgroups_and_the_periods_of_the_fit(run, loans, fast, tmp_path):
    rows, dated, model = pd.read_csv(loans), tmp_path / "dated.csv", tmp_path / "model.dubito"
    rows["opened"] = pd.date_range("2024-01-01", periods=100).repeat(4)
    rows.to_csv(dated, index=False)
    fitted = run("fit", dated, "--target", "status", "--time", "opened", "-o", model, *fast)
    assert "57 from 2024-03-26 to 2024-04-09" in fitted.err
    scores = json.loads(run("evaluate", model, dated, "--by", "region", "--json").out)
    is_right = dubito.load(model).predict(rows) == rows["status"]
    for parts, keys in (
        (scores["by"]["region"], rows["region"]),
        (scores["periods"], rows["opened"].dt.strftime("%Y-%m")),
    ):
        found = {name: part["accuracy"] for name, part in parts.items()}
        assert found == pytest.approx(is_right.groupby(keys).mean().to_dict())
    assert "By 'opened':" in run("evaluate", model, dated).out
    run("evaluate", model, dated, "--by", "regoin").assert_refused("Did you mean 'region'")


@pytest.mark.slow
def test_a_model_of_format_1_says_what_it_lacks_and_does_the_rest(run, tmp_path):
    model, rows = (FORMAT_1 / f"table-classifier.{ending}" for ending in ("dubito", "rows.csv"))
    for command in ("explain", "drift"):
        run(command, model, rows).assert_refused("format 1", "prototypes", "Fit it again")
    answers = run("predict", model, rows, "--reasons", "--refer-cost", 0.1).table()
    assert answers["reason"].str.contains("for a referral").any()
    dubito.load(model).report(tmp_path / "page.html", pd.read_csv(rows), answers["prediction"])
    assert "Confusion matrix" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_review_needs_no_torch(classifier, new_loans, tmp_path):
    report = ["--report", str(tmp_path / "page.html"), "--by", "region", "--costs", "default=8"]
    commands = [["explain"], ["drift"], ["predict", "--reasons"], ["evaluate", *report]]
    code = (
        "import sys; from dubito.cli import main\n"
        f"for command in {commands}: assert main([*command, *sys.argv[1:]]) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, classifier, new_loans], check=True)
