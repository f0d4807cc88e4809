import json
import shutil
import warnings
from dataclasses import asdict

import pandas as pd
import pytest
from sklearn.metrics import f1_score, log_loss

import dubito
from dubito.cli.output import plain_warnings


def test_evaluate_agrees_with_scikit_learn_on_the_predictions(run, classifier, new_loans):
    answers, truth = run("predict", classifier, new_loans).table(), pd.read_csv(new_loans)["status"]
    options = ["--json", "--positive-label", "default"]
    scores = json.loads(run("evaluate", classifier, new_loans, *options).out)
    assert scores["rows"] == 300
    assert scores["nll"] == pytest.approx(log_loss(truth, answers["p_repaid"]))
    assert scores["f1"] == pytest.approx(
        f1_score(truth, answers["prediction"], pos_label="default")
    )


@pytest.mark.slow
def test_evaluate_tells_foreign_rows_apart_and_writes_a_report(run, regressor, new_loans, tmp_path):
    foreign, page = tmp_path / "foreign.csv", tmp_path / "page.html"
    pd.read_csv(new_loans).eval("age = age * 12").to_csv(foreign, index=False)
    outcome = run("evaluate", regressor, new_loans, "--ood", foreign, "--report", page)
    scores = dict(line.split() for line in outcome.out.splitlines()[1:])
    assert float(scores["ood_auroc"]) > 0.99
    assert "Foreign AUROC" in page.read_text(encoding="utf-8")


def test_evaluate_finds_another_target_and_counts_its_gaps(run, classifier, new_loans, tmp_path):
    table = pd.read_csv(new_loans).rename(columns={"status": "outcome"})
    table.loc[:9, "outcome"] = None
    table.to_csv(tmp_path / "table.csv", index=False)
    run("evaluate", classifier, tmp_path / "table.csv").assert_refused("'status'", "--target")
    outcome = run("evaluate", classifier, tmp_path / "table.csv", "--target", "outcome")
    assert outcome.out.startswith("Scores on 290 rows")
    assert "10 of the 300 rows have no target" in outcome.err


def test_calibrate_sets_the_coverage_from_fresh_rows(run, regressor, new_loans, tmp_path):
    model = shutil.copy(regressor, tmp_path)
    assert run("calibrate", model, new_loans, "-o", model, "--coverage", 0.6).status == 0
    scores = json.loads(run("evaluate", model, new_loans, "--json").out)
    assert scores["coverage"] == pytest.approx(0.6, abs=0.01)
    # The baseline was scored on other rows, so it no longer stands beside the model's scores.
    assert "linear" in run("show", regressor).out
    assert "linear" not in run("show", model).out


def test_show_describes_the_model(run, classifier):
    text, facts = run("show", classifier).out, json.loads(run("show", classifier, "--json").out)
    model = dubito.load(classifier)
    assert all(word in text for word in ("'repaid'", "loan_id", "hidden 1", "accuracy", "Latency"))
    assert facts["architecture"] == json.loads(json.dumps(asdict(model.architecture_)))
    assert facts["held_out_scores"] == model.held_out_scores_
    assert facts["latency_ms"] > 0


def test_the_demo_runs_the_main_job_on_two_screens(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = run("demo", "--out", "demo", "--time-limit", 4)
    assert outcome.status == 0, outcome.err
    spoiled, reason = outcome.out.split("1,000 times too small:")[1].splitlines()[2:4]
    assert spoiled.endswith("unfamiliar")
    assert reason.startswith("  because mean area is")
    lines = (outcome.err + outcome.out).splitlines()
    assert len(lines) <= 70
    assert max(map(len, lines)) <= 100
    assert "Permutation importance" in (tmp_path / "demo/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("command", ["demo", "fit", "calibrate", "predict", "evaluate", "show"])
def test_each_command_has_help(run, command):
    assert command in run("--help").out
    assert run(command, "--help").out.startswith(f"Usage: dubito {command}")


def test_version(run):
    assert run("--version").out == f"dubito {dubito.__version__}\n"


def test_an_unknown_option_exits_with_2(run):
    outcome = run("show", "model.dubito", "--colour")
    assert (outcome.status, outcome.out) == (2, "")
    assert "--colour" in outcome.err


def test_warnings_that_differ_only_in_counts_are_shown_once(capsys):
    with plain_warnings():
        for column, rows in [("x1", 3), ("x1", 1200), ("x2", 3)]:
            warnings.warn(
                f"{column!r} is odd\nin {rows:,} rows", dubito.DubitoWarning, stacklevel=1
            )
    assert capsys.readouterr().err.splitlines() == [
        "Warning: 'x1' is odd in 3 rows",
        "Warning: 'x2' is odd in 3 rows",
    ]


def test_calibrate_leaves_out_rows_without_a_target_only_on_purpose(
    run, classifier, new_loans, tmp_path
):
    table, late = pd.read_csv(new_loans), tmp_path / "late.csv"
    table.assign(status=table["status"][50:]).to_csv(late, index=False)
    command = "calibrate", classifier, late, "-o", tmp_path / "again.dubito"
    run(*command).assert_refused("50 of the 300 rows have no target", "--drop-unlabelled")
    assert run(*command, "--drop-unlabelled").status == 0
    assert "on 250 rows" in run("show", tmp_path / "again.dubito").out


def test_evaluate_counts_rows_by_the_fits_weights(run, loans, new_loans, fast, tmp_path):
    model, table = tmp_path / "weighted.dubito", pd.read_csv(new_loans)
    fit = run("fit", loans, "--target", "status", "--weight", "age", "-o", model, *fast)
    assert fit.status == 0
    repaid = run("predict", model, new_loans).table()["p_repaid"]
    for options, weights in (([], table["age"]), (["--unweighted"], None)):
        scores = json.loads(run("evaluate", model, new_loans, "--json", *options).out)
        expected = log_loss(table["status"], repaid, sample_weight=weights)
        assert scores["nll"] == pytest.approx(expected)
    table.drop(columns="age").to_csv(lacking := tmp_path / "lacking.csv", index=False)
    run("evaluate", model, lacking).assert_refused("'age'", "--unweighted")
