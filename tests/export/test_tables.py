import subprocess
import sys
from itertools import cycle

import numpy as np
import onnx
import pandas as pd
import pytest

import dubito
from dubito.config import METHODS
from dubito.errors import ExportError
from dubito.tracing import COMPOSITES


@pytest.fixture(scope="module")
def fresh(visits):
    table = visits(150, seed=1)[0]
    table.loc[0:2, "size"] = [np.nan, 1e300, -np.inf]
    table.loc[3:6, "city"] = ["Quito", " Graz", "LYON", "?"]
    table.loc[7, "plan"] = None
    table.loc[8:9, "when"] = [pd.NaT, pd.Timestamp("1931-03-01")]
    table.loc[10, ["size", "plan", "when"]] = [500, "gold", pd.Timestamp("2099-01-01")]
    return table


@pytest.mark.slow
@pytest.mark.parametrize(("method", "target"), [*zip(METHODS, cycle([1, 2]))])
def test_raw_columns_get_the_answers_of_assess(fit, visits, served, fresh, method, target):
    """Nothing after freezing knows the method, so they take turns at labels and at values."""
    train = visits(300, seed=0)
    model = fit(train[0], train[target], method)
    answers = served(model).assert_answers_as(model, fresh)
    assert "size" in answers.novelty_columns[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["asinh", "histogram"])
def test_a_long_tailed_target_keeps_its_units(fit, visits, served, fresh, name, monkeypatch):
    monkeypatch.setattr("dubito.fit.likelihood._best", lambda *_: name)
    table, _, signal = visits(300, seed=0)
    model = fit(table, np.exp(2 * signal), "ensemble", epochs=10)
    assert name in model._model.task.likelihood
    widest = np.median(np.diff(model.predict_interval(fresh)))
    answers = served(model, max_width=1.01 * widest).assert_answers_as(
        model, fresh, max_width=1.01 * widest
    )
    assert set(answers.decision) == {"accept", "refer", "unfamiliar"}


@pytest.mark.parametrize(
    "options", [{"coverage": 0.8, "per_class": True}, {"max_error": 0.25, "false_alarm": 0.2}]
)
def test_the_options_of_assess_are_built_in(classifier, served, fresh, options):
    service = served(classifier, **options)
    answers = service.assert_answers_as(classifier, fresh, **options)
    shown = ["prediction_set", "decision"]
    assert not answers[shown].equals(classifier.assess(fresh)[shown])
    assert options.items() <= service.facts["policy"].items()


def test_any_batch_size_gives_the_same_answers(classifier, served, fresh):
    service = served(classifier)
    whole = service(fresh)
    for rows in (slice(0), slice(1), slice(20, 33)):
        for name, found in service(fresh[rows]).items():
            if found.dtype.kind == "f":
                np.testing.assert_allclose(found, whole[name][rows], rtol=1e-9, atol=1e-12)
            else:
                np.testing.assert_array_equal(found, whole[name][rows])


def test_the_file_is_standard_and_deterministic(classifier, tmp_path):
    for name in ("first.onnx", "second.onnx"):
        classifier.export_onnx(tmp_path / name)
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
    onnx.checker.check_model(tmp_path / "first.onnx", full_check=True)
    graph = onnx.load(tmp_path / "first.onnx").graph
    assert {node.domain for node in graph.node} == {"", "ai.onnx.ml"}
    assert not [n for n in graph.node if n.op_type.startswith(("Random", "Bernoulli", "Dropout"))]
    assert [port.name for port in graph.input] == ["size", "age", "city", "plan", "member", "when"]


@pytest.mark.parametrize("columns", [["size"], ["city"], ["when"]])
def test_one_kind_of_column_is_enough(fit, visits, served, fresh, columns):
    table, labels, _ = visits(200, seed=0)
    model = fit(table[columns], labels == "low")
    served(model).assert_answers_as(model, fresh[columns])


@pytest.mark.parametrize("seed", [1, 3, 7, 12, 14])
def test_rows_that_lie_on_a_threshold_get_the_models_answers(served, seed):
    """With few distinct rows, most of them equal a held-out row."""
    rng = np.random.default_rng(seed)
    columns = rng.choice([*"abc"], (2 + seed % 2, 400), p=[0.7, 0.2, 0.1])
    table, settings = pd.DataFrame(columns.T).add_prefix("c"), dubito.Config(epochs=1)
    model = dubito.Classifier(method="plain", effort="quick", config=settings, random_state=0)
    model.fit(table, rng.integers(2, size=400))
    served(model).assert_answers_as(model, table)


def test_categories_are_read_as_the_training_rows_spelled_them(fit, served, tmp_path):
    spellings = {
        "padded": ["red   ", "green ", "      "],
        "spaced": ["New  York", "Le\xa0Mans", "Sa\u0303o Paulo"],
        "cased": ["McDonald", "MCDONALD", "MCDONALD", "Other"],
        "pain": ["None", "Some", None],
        "gauge": [1.125, 2.5],
    }
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(cells, 200) for name, cells in spellings.items()})
    model = fit(table, rng.integers(2, size=200), column_types={"gauge": "category"})
    model.save(tmp_path / "model.dubito")
    served(dubito.load(tmp_path / "model.dubito")).assert_answers_as(model, table)


def test_a_pooled_value_is_not_kept_in_any_spelling(fit, tmp_path):
    names = [f"town {row % 40}  " for row in range(199)] + ["Hermitage  "]
    model = fit(pd.DataFrame({"home": names}), np.arange(200) % 2)
    model.export_onnx(tmp_path / "model.onnx")
    content = (tmp_path / "model.onnx").read_bytes()
    assert b"town 7  " in content
    assert b"Hermitage" not in content


@pytest.mark.slow
def test_a_column_may_have_the_name_of_an_answer(fit, visits, served, fresh):
    names = {"size": "confidence", "age": "input_confidence", "city": "/add_1"}
    table, labels, _ = visits(200, seed=0)
    model = fit(table.rename(columns=names), np.unique(labels, return_inverse=True)[1])
    service = served(model)
    service.assert_answers_as(model, fresh.rename(columns=names))
    assert service.facts["columns"]["input_input_confidence"] == "confidence"


def test_a_faulty_export_leaves_the_old_file(classifier, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(b"old")
    monkeypatch.setitem(COMPOSITES, np.cos, np.sin)
    with pytest.raises(ExportError, match="differs from the model"):
        classifier.export_onnx(tmp_path / "model.onnx")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_misuse_is_refused(classifier, tmp_path):
    with pytest.raises(dubito.InputError, match="max_width"):
        classifier.export_onnx(tmp_path / "model.onnx", max_width=1)
    with pytest.raises(dubito.InputError, match=r"End it in \.onnx"):
        classifier.export_onnx(tmp_path / "model.dubito")
    with pytest.raises(dubito.InputError, match="no folder"):
        classifier.export_onnx(tmp_path / "absent" / "model.onnx")


@pytest.mark.slow
def test_predicting_imports_nothing_heavy(classifier, fresh, tmp_path):
    command = "predict model.dubito rows.csv -o answers.csv"
    unwanted = "onnx rich dubito.job dubito.review"
    classifier.save(tmp_path / "model.dubito")
    fresh.to_csv(tmp_path / "rows.csv", index=False)
    script = "import sys, dubito.cli; assert not dubito.cli.main(); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, *command.split()]
    imported = subprocess.check_output(arguments, cwd=tmp_path, text=True).split()
    assert {"torch", "sklearn", "scipy", "matplotlib", *unwanted.split()}.isdisjoint(imported)


@pytest.mark.slow
def test_the_fallback_later_dates_and_a_moved_base_rate_are_built_in(fit, visits, served):
    table, labels, values = visits(600, seed=1)
    later = table.assign(when=(table.when + pd.Timedelta(days=1500)).astype(str))
    later["size"] *= np.geomspace(1, 1000, len(later))
    is_kept = (labels != "low") | (np.arange(len(labels)) % 5 == 0)
    classifier = fit(*visits(600, seed=0)[:2]).calibrate(table[is_kept], labels[is_kept])
    assert classifier._model.task.shifts is not None
    answers = served(classifier).assert_answers_as(classifier, later)
    assert answers.aleatoric.iloc[-1] == 0 < answers.epistemic.iloc[-1]
    regressor = fit(table, values)
    answers = served(regressor).assert_answers_as(regressor, later)
    assert answers.prediction.iloc[-1] == pytest.approx(values.mean())


@pytest.mark.filterwarnings("ignore:The detector caught")
def test_known_bad_examples_are_refused_by_the_export_too(served):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=400), "b": rng.choice(["x", "y", None], 400)})
    X.loc[::9, "a"] = np.nan
    is_bad = (X["a"].abs() < 0.3) & (X["b"] == "x")
    model = dubito.Regressor(method="plain", effort="quick", config=dubito.Config(epochs=2))
    model.set_params(random_state=0).fit(
        X[~is_bad], rng.normal(size=400)[~is_bad], unfamiliar=X[is_bad]
    )
    answers = served(model).assert_answers_as(model, X)
    scores = answers["novelty_score"]
    assert dubito.metrics.ood_auroc(scores[~is_bad], scores[is_bad]) > 0.85
