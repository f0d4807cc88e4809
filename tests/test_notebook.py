"""What a notebook shows, and how warnings read in Python."""

import sys
from html import unescape
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import dubito
from dubito.cli.output import plain_warnings
from dubito.errors import in_python, warn
from dubito.progress import progress_display

FAST = {"method": "plain", "config": dubito.Config(epochs=2), "random_state": 0}


@pytest.fixture
def outputs(monkeypatch):
    """Each output of a stand-in notebook, as all the HTML that it has had."""
    outputs = []

    def display(shown, display_id):
        outputs.append(drawn := [shown._repr_html_()])
        return SimpleNamespace(update=lambda shown: drawn.append(shown._repr_html_()))

    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    return outputs


@pytest.fixture(scope="module")
def table():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["<b>x", "z"])
    return X, X["z"] + X["<b>x"]


def test_a_fit_has_one_bar_that_keeps_text_as_text(outputs, table, capsys):
    model = dubito.Regressor(**FAST).fit(*table)
    (drawn,) = outputs
    assert capsys.readouterr().err == ""
    assert any("training" in page for page in drawn)
    assert '<progress value="1.000"></progress> fitted' in drawn[-1]
    assert "<details><summary>60 rows." in drawn[-1]
    assert "&lt;b&gt;x" in drawn[-1]
    assert str(model.architecture_) in unescape(model.architecture_._repr_html_())


def test_a_broken_fit_says_where_it_stopped(outputs):
    def broken_fit():
        with progress_display("auto") as progress:
            progress.update("search", 0.25)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        broken_fit()
    assert 'value="0.250"></progress> stopped in search' in outputs[0][-1]


def test_a_report_displays_in_a_frame_that_runs_nothing(table):
    report = dubito.Regressor(**FAST).fit(*table).report(None, *table)
    start, _, page = report._repr_html_().removesuffix('"></iframe>').partition(' srcdoc="')
    assert " sandbox " in start
    assert not {*'"<>'} & {*page}
    assert unescape(page) == report.html
    assert report.html.lstrip().startswith("<!DOCTYPE html>")


def test_warnings_point_at_the_caller_and_name_its_arguments(table):
    X, y = table
    with pytest.warns(dubito.DubitoWarning) as caught:
        make_pipeline(dubito.Regressor(**FAST)).fit(X.assign(same=1), y)
    assert {each.filename for each in caught} == {__file__}
    assert str(caught[0].message).endswith("give `column_types`.")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give --missing=-9 (in Python, missing='-9').", "Give `missing='-9'`."),
        ("Leave out 'a' with --ignore (column_types).", "Leave out 'a' with `column_types`."),
        ("Give costs (--costs LABEL=COST), or not.", "Give costs, or not."),
        ("Left out 'a--b' (constant).", "Left out 'a--b' (constant)."),
    ],
)
def test_python_and_the_commands_each_get_their_own_words(message, expected, capsys):
    assert in_python(message) == expected
    with plain_warnings():
        warn(message)
    assert capsys.readouterr().err == f"Warning: {message}\n"
