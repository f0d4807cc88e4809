import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import dubito
from dubito.cli import serving


def test_the_csv_holds_what_python_answers(run, classifier, new_loans):
    outcome = run("predict", classifier, new_loans)
    answers, table, model = outcome.table(), pd.read_csv(new_loans), dubito.load(classifier)
    expected = model.assess(table)
    assert list(answers) == [*expected, "p_default", "p_repaid", "loan_id"]
    for name in ("prediction_set", "novelty_columns"):
        answers[name] = answers[name].map(json.loads).map(tuple)
    assert answers[list(expected)].to_numpy().tolist() == expected.to_numpy().tolist()
    np.testing.assert_array_equal(answers[["p_default", "p_repaid"]], model.predict_proba(table))
    assert answers["loan_id"].tolist() == table["loan_id"].tolist()
    assert outcome.err.startswith(f"300 rows: {(expected['decision'] == 'accept').sum()} accept")


def test_pieces_give_the_same_bytes_as_the_whole(run, regressor, new_loans, monkeypatch, tmp_path):
    whole = run("predict", regressor, new_loans).out
    monkeypatch.setattr(serving, "_MOST_CELLS", 150)
    outcome = run("predict", regressor, new_loans, "-o", tmp_path / "answers.csv", "--quiet")
    assert (outcome.out, outcome.err) == ("", "")
    assert (tmp_path / "answers.csv").read_text() == whole


def test_no_rows_give_a_header(run, classifier, tmp_path):
    (tmp_path / "none.csv").write_text("income,age,region\n")
    answers = run("predict", classifier, tmp_path / "none.csv").table()
    assert (len(answers), answers.columns[0], answers.columns[-1]) == (0, "prediction", "p_repaid")


def test_an_identifier_does_not_hide_an_answer(run, loans, fast, tmp_path):
    table, model = tmp_path / "table.csv", tmp_path / "model.dubito"
    table.write_text(loans.read_text().replace("loan_id", "decision"))
    run("fit", table, "--target", "status", "-o", model, *fast)
    answers = run("predict", model, table).table()
    assert set(answers["decision"]) <= {"accept", "refer", "unfamiliar"}
    assert answers["input_decision"][0] == "L00000"


def test_a_limit_on_width_refers_rows_and_says_what_is_left(run, regressor, new_loans):
    free = run("predict", regressor, new_loans).table()
    limit = (free["upper"] - free["lower"]).median()
    outcome = run("predict", regressor, new_loans, "--max-width", limit)
    familiar = outcome.table().query("decision != 'unfamiliar'")
    too_wide = familiar["upper"] - familiar["lower"] > limit
    assert (familiar["decision"] == "refer").equals(too_wide)
    assert "This accepts" in outcome.err


def test_each_warning_is_one_line_and_shown_once(run, classifier, new_loans, monkeypatch):
    monkeypatch.setattr(serving, "_MOST_CELLS", 150)
    outcome = run("predict", classifier, new_loans, "--max-error", 0.001, "--quiet")
    assert "accept" not in set(outcome.table()["decision"])
    assert outcome.err.startswith("Warning: max_error=0.001 cannot be met")
    assert outcome.err.count("\n") == 1


def test_a_fault_late_in_the_file_leaves_the_old_output_whole(
    run, classifier, new_loans, monkeypatch, tmp_path
):
    monkeypatch.setattr(serving, "_MOST_CELLS", 150)
    (tmp_path / "bad.csv").write_text(new_loans.read_text() + "L1,plenty,30,north,repaid\n")
    (tmp_path / "answers.csv").write_text("old")
    outcome = run("predict", classifier, tmp_path / "bad.csv", "-o", tmp_path / "answers.csv")
    outcome.assert_refused("'income'", "'plenty'", "301")
    assert (tmp_path / "answers.csv").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "word"),
    [(["--max-width", 1], "max_error"), (["--coverage", 2], "coverage"), (["-o", "a.xlsx"], "CSV")],
)
def test_a_bad_option_is_refused(run, classifier, new_loans, options, word):
    run("predict", classifier, new_loans, *options).assert_refused(word)


def test_the_wrong_files_are_refused(run, classifier, new_loans):
    run("predict", new_loans, classifier).assert_refused("new.csv")
    run("predict", classifier, new_loans, "-o", new_loans).assert_refused("overwrite")


@pytest.mark.slow
def test_it_reads_standard_input_and_imports_nothing_heavy(run, classifier, new_loans):
    program = (
        "import sys; from dubito.cli import main; assert main() == 0;"
        "heavy = {'torch', 'sklearn', 'scipy', 'matplotlib', 'jinja2'} & set(sys.modules);"
        "assert not heavy, heavy"
    )
    command = [sys.executable, "-c", program, "predict", classifier, "-"]
    answers = subprocess.check_output(command, input=new_loans.read_bytes())
    assert answers.decode() == run("predict", classifier, new_loans).out


@pytest.mark.slow
def test_a_reader_that_leaves_early_is_no_fault(classifier, new_loans, tmp_path):
    pd.concat([pd.read_csv(new_loans)] * 30).to_csv(tmp_path / "long.csv", index=False)
    command = [sys.executable, "-m", "dubito", "predict", classifier, tmp_path / "long.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"prediction,")
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0
