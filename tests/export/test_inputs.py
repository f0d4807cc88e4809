import numpy as np
import onnx
import pandas as pd
import pytest

from dubito import DubitoWarning
from dubito.data.table import TableSchema

DAYS = pd.Series(pd.date_range("2023-01-13", periods=30, freq="11D"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The label")
def test_the_users_markers_are_gaps_in_the_export_too(fit, visits, served):
    table, labels, _ = visits(300, seed=0)
    table["when"] = table["when"].astype(str)
    table.loc[:20, ["size", "city", "when"]] = [-200, "***", "9999-12-31"]
    model = fit(table.drop(columns="visit_id"), labels, missing=(-200, "***", "9999-12-31"))
    blank = table.assign(size=np.nan, city=None, when=None)[:3]
    np.testing.assert_array_equal(model.predict_proba(table[:3]), model.predict_proba(blank))
    served(model).assert_answers_as(model, table)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The label")
def test_zones_far_dates_serial_days_and_spellings_are_read_as_in_python(fit, served):
    rng = np.random.default_rng(0)
    hours = pd.to_timedelta(rng.integers(0, 9000, 300), "h")
    local = pd.Series(pd.Timestamp("2023") + hours)
    table = pd.DataFrame(
        {
            "at": local.dt.strftime("%Y-%m-%dT%H:%M+09:00"),
            "until": local.dt.strftime("%Y-%m-%d").mask(rng.random(300) < 0.4, "9999-12-31"),
            "serial": rng.integers(45_000, 45_300, 300).astype(str),
            "town": rng.choice(["İzmir", "İZMİR", "izmir", "Bursa", "Bursa."], 300),
        }
    )
    table.loc[:2, "town"] = ["Izmir", "BURSA.", "İZMİR."]  # spellings that the model does not keep
    with pytest.warns(DubitoWarning, match="9999-12-31"):
        model = fit(table, local.dt.hour > 11, column_types={"serial": "date"})
    served(model).assert_answers_as(model, table)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Left out of the model", "ignore:The label")
def test_every_node_has_a_name_of_its_own(classifier, tmp_path):
    classifier.export_onnx(tmp_path / "model.onnx")
    names = [node.name for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert len({*names} - {""}) == len(names)


@pytest.mark.parametrize(
    ("form", "shown"),
    [("%b %d, %Y", "Mmm 99, 9999"), ("%d/%m/%y", "99/99/99"), ("%Y-%m", "9999-99")],
)
def test_it_says_which_dates_of_the_fit_it_will_not_read(fit, served, form, shown):
    days = pd.DataFrame({"day": DAYS.dt.strftime(form)})
    model = fit(pd.concat([days] * 4, ignore_index=True), np.linspace(0, 1, 120), epochs=1)
    with pytest.warns(DubitoWarning, match=f"'{shown}', which column 'day'"):
        served(model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S.%fZ", "%d.%m.%Y %H:%M"])
def test_it_says_nothing_of_dates_that_it_reads(form):
    schema = TableSchema.infer(pd.DataFrame({"day": DAYS.dt.strftime(form)}))
    assert schema.columns[0].format.patterns
    assert not schema.columns[0].export_warnings()


@pytest.mark.parametrize("spelling", ["K{}", " K{}", "10{}.0"])
def test_the_rarer_levels_of_a_long_category_are_known_to_the_export(fit, served, spelling):
    codes = [spelling.format(row % 300) for row in range(1_800)]
    X = pd.DataFrame({"x": np.linspace(0, 1, 1_800), "code": codes})
    model = fit(X, X["x"], epochs=1, column_types={"code": "category"})
    rows = pd.concat([X[::5], X[:10].assign(code="junk")])
    answers = served(model).assert_answers_as(model, rows)
    assert (answers.decision[-10:] == "unfamiliar").all()
    assert (answers.decision[:-10] == "unfamiliar").mean() < 0.05
