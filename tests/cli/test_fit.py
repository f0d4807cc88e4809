import json
from dataclasses import replace

import pandas as pd
import pytest

import dubito
from dubito.fit import pipeline


@pytest.fixture
def fit(run, loans, fast, tmp_path):
    def fit(*options, data=loans, target="status", output=tmp_path / "model.dubito"):
        return run("fit", data, "--target", target, "-o", output, *fast, *options)

    return fit


def test_it_says_how_it_read_the_table_before_it_trains(fit, training_raises):
    training_raises(dubito.TrainingError("The loss diverged."))
    outcome = fit(target="Status ")
    lines = [line.split() for line in outcome.err.splitlines()]
    assert "classification of 'status' (the target has 2 labels)" in outcome.err
    assert [words[:2] for words in lines[3:7]] == [
        ["loan_id", "id"],
        ["income", "number"],
        ["age", "number"],
        ["region", "category"],
    ]
    assert (outcome.status, outcome.err.splitlines()[-1]) == (1, "Error: The loss diverged.")


def test_the_command_and_python_give_one_model(classifier, loans):
    table, loaded = pd.read_csv(loans), dubito.load(classifier)
    X, y = table.drop(columns="status"), table["status"]
    again = dubito.Classifier(**loaded.get_params()).fit(X, y)
    pd.testing.assert_frame_equal(again.assess(X), loaded.assess(X))


def test_options_reach_the_model(fit, run, tmp_path):
    roles = ["--column-types", "Region=ignore", "--group", "loan_id", "--weight", "age"]
    outcome = fit(*roles, "--coverage", 0.8, "--false-alarm", 0.1, "--quiet")
    shown = json.loads(run("show", tmp_path / "model.dubito", "--json").out)
    assert (outcome.status, outcome.out, outcome.err) == (0, "", "")
    assert [column["kind"] for column in shown["columns"]] == ["id", "number", "ignore", "ignore"]
    assert (shown["coverage"], shown["false_alarm"], shown["method"]) == (0.8, 0.1, "plain")


@pytest.mark.slow
def test_the_task_can_be_overruled(fit, tmp_path):
    assert "regression of 'age'" in fit(target="age").err
    assert "(as asked)" in fit("--task", "classification", target="age").err
    assert isinstance(dubito.load(tmp_path / "model.dubito"), dubito.Classifier)


def test_reading_options_settle_an_odd_file(fit, run, loans, tmp_path):
    odd = tmp_path / "odd.txt"
    pd.read_csv(loans).to_csv(odd, sep="~", decimal=",", header=False, index=False)
    reading = ["--separator", "~", "--decimal", ",", "--no-header", "--encoding", "latin-1"]
    assert fit(*reading, data=odd, target="5").status == 0
    scores = json.loads(run("evaluate", tmp_path / "model.dubito", odd, "--json", *reading).out)
    assert scores["accuracy"] > 0.8


@pytest.mark.slow
def test_it_writes_a_report_about_the_positive_label(fit, tmp_path):
    assert fit("--report", tmp_path / "page.html", "--positive-label", "default").status == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "probability given to “default”" in page
    assert "Linear baseline" in page


def test_a_model_that_awaits_calibration_is_saved_without_its_report(
    fit, run, new_loans, monkeypatch, tmp_path
):
    def of_trained_network(*arguments, fit_model=pipeline.fit_model, **options):
        model, held_out = fit_model(*arguments, **options)
        return replace(model, record=replace(model.record, pretrained="network")), held_out

    monkeypatch.setattr(pipeline, "fit_model", of_trained_network)
    outcome = fit("--report", tmp_path / "page.html")
    assert (outcome.status, "Warning: No report was written" in outcome.err) == (0, True)
    assert not (tmp_path / "page.html").exists()
    answers = run("predict", tmp_path / "model.dubito", new_loans).table()
    assert list(answers) == ["prediction", "p_default", "p_repaid", "loan_id"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--target", "sttaus"], ["'sttaus'", "Did you mean 'status'"]),
        (["--task", "cluster"], ["--task", "'cluster'"]),
        (["--method", "magic"], ["method", "'magic'"]),
        (["--coverage", "90"], ["coverage", "90"]),
        (["--column-types", "age"], ["NAME=KIND"]),
        (["--column-types", "age=words"], ["'words'", "category"]),
        (["--ignore", "status"], ["'status' is the target"]),
        (["--group", "branch"], ["'branch'"]),
        (["--positive-label", "maybe"], ["'maybe'", "'repaid'"]),
        (["--config", "absent.toml"], ["absent.toml"]),
        (["-o", "no/folder/model.dubito"], ["no folder"]),
        (["--report", "no/folder/page.html"], ["no folder"]),
        (["--report", "model.dubito"], ["overwrite"]),
    ],
)
def test_a_bad_option_is_refused_before_training(
    fit, training_raises, monkeypatch, tmp_path, options, words
):
    monkeypatch.chdir(tmp_path)
    training_raises(AssertionError("training began"))
    fit("--quiet", "--column-types", "loan_id=id", *options).assert_refused(*words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (None, "table.csv"),
        ("", "empty"),
        ("x,status\n", "rows"),
        ("x,status\n" + "".join(f"{row % 7}.5,repaid\n" for row in range(30)), "1 class"),
    ],
    ids=["missing", "empty", "no rows", "one class"],
)
def test_a_bad_table_gets_one_message(fit, tmp_path, content, word):
    if content is not None:
        (tmp_path / "table.csv").write_text(content)
    fit(data=tmp_path / "table.csv").assert_refused(word)


def test_it_never_overwrites_its_input(fit, loans, tmp_path):
    before = loans.read_bytes()
    (tmp_path / "link").symlink_to(loans)
    fit(output=tmp_path / "link").assert_refused("overwrite")
    assert loans.read_bytes() == before


def test_the_checkpoint_cannot_take_the_path_of_the_model(fit, tmp_path):
    fit("--checkpoint-dir", tmp_path / "run", output=tmp_path / "run").assert_refused("overwrite")


def test_ctrl_c_says_how_to_resume(fit, training_raises, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    training_raises(KeyboardInterrupt())
    without, saving = fit(), fit("--checkpoint-dir", "my run")
    assert (without.status, saving.status) == (130, 130)
    assert "add --checkpoint-dir" in without.err
    assert "run the same command again, with --checkpoint-dir 'my run'" in saving.err
    assert not (tmp_path / "model.dubito").exists()


def test_the_main_job_on_the_real_loan_table(fit, run, data_dir, tmp_path):
    table = data_dir / "tables" / "loan.csv"
    assert fit(data=table, target="Loan_Status").status == 0
    answers, truth = run("predict", tmp_path / "model.dubito", table).table(), pd.read_csv(table)
    assert answers["Loan_ID"].tolist() == truth["Loan_ID"].tolist()
    assert (answers["prediction"] == truth["Loan_Status"]).mean() > 0.75


def test_other_rows_can_calibrate(fit, run, new_loans, tmp_path):
    assert fit("--calibration", new_loans).status == 0
    shown = json.loads(run("show", tmp_path / "model.dubito", "--json").out)
    assert (shown["rows"], shown["held_out_rows"]) == (400, 300)
