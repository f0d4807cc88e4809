import json
import os
import shutil
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import dubito
from dubito.cli import main
from dubito.errors import ExportError
from dubito.export import operators
from dubito.export.c_file import CModel
from dubito.export.c_text import TEXT
from dubito.export.compiling import answers_in_c, built
from dubito.export.kernels import Term
from dubito.tracing import Graph, tensor_type

KEPT = Path(__file__).parents[1] / "formats"
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="There is no C compiler.")

# Each row's answer is found once alone, and then by four threads at once.
PROGRAM = r"""
#include <math.h>
#include <stdio.h>
#include "model.h"
#define ROWS 3
static const model_row rows[ROWS] = {
    {.size = 55, .age = 40, .city = "Graz", .plan = "plus", .member = "True", .when = 1.6e9},
    {.size = 1e300, .age = NAN, .city = NULL, .plan = "", .member = "\xff\xe2\x80", .when = NAN},
    {.size = -INFINITY, .age = 30, .city = LONG, .plan = " BASIC\r", .member = "no", .when = 1.6e9},
};
static model_answer alone[ROWS];
#ifdef THREADS
#include <pthread.h>
static void *repeat(void *fault) {
    for (int i = 0; i < 300; i++) {
        model_answer answer;
        model_assess(&rows[i % ROWS], &answer);
        if (answer.novelty_score != alone[i % ROWS].novelty_score) return fault;
    }
    return NULL;
}
#endif
int main(void) {
    for (int i = 0; i < ROWS; i++) {
        model_assess(&rows[i], &alone[i]);
        printf("%s %s ", model_classes[alone[i].label], alone[i].decision);
        printf("%.9f\n", alone[i].confidence);
    }
#ifdef THREADS
    pthread_t threads[4];
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, repeat, alone);
    for (int i = 0; i < 4; i++) {
        void *fault;
        if (pthread_join(threads[i], &fault) || fault) return 1;
    }
#endif
    return 0;
}
""".replace("LONG", '"' + "São " * 500 + '"')
PROGRAMS_ROWS = pd.DataFrame(
    {
        "size": [55, 1e300, -np.inf],
        "age": [40, np.nan, 30],
        "city": ["Graz", None, "São " * 500],
        "plan": ["plus", "", " BASIC\r"],
        "member": ["True", "unreadable", "no"],
        "when": pd.to_datetime([1.6e9, np.nan, 1.6e9], unit="s"),
    }
)


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert not result.returncode, result.stderr
    return result.stdout


def assert_prints_the_answers(printed, model):
    labels, decisions, confidences = zip(*map(str.split, printed.splitlines()), strict=True)
    expected = model.assess(PROGRAMS_ROWS)
    assert (list(labels), list(decisions)) == (list(expected.prediction), list(expected.decision))
    np.testing.assert_allclose(np.array(confidences, float), expected.confidence, atol=1e-5)


def assert_answers_as_assess(answer, rows, expected):
    found = pd.DataFrame([answer(row) for row in rows], index=expected.index)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


def through_the_structs(model, table):
    code = CModel.of(model._model, model._model.policy())
    library = built({"model.c": code.source, "model.h": code.header}, ["cc"], STRICT, tuned=False)
    cells = {f.name: table[f.name].to_numpy(object if f.kind == TEXT else float) for f in code.row}
    return answers_in_c(library, code, cells)


@pytest.fixture(scope="module")
def folder(classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    classifier.save(folder / "model.dubito")
    assert not main(["export", str(folder / "model.dubito"), "-o", str(folder / "model.c")])
    (folder / "main.c").write_text(PROGRAM, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def answer(classifier):
    return classifier.compiled()


@pytest.mark.parametrize("sanitisers", ["address,undefined,float-cast-overflow", "thread"])
def test_a_program_gets_the_answers_under_the_sanitisers(classifier, folder, sanitisers):
    flags = [f"-fsanitize={sanitisers}", "-fno-sanitize-recover=all", "-DTHREADS", "-pthread"]
    run("cc", *STRICT, "-O1", *flags, "main.c", "model.c", "-lm", "-o", "main", cwd=folder)
    assert_prints_the_answers(run("./main", cwd=folder), classifier)


@pytest.mark.skipif(not shutil.which("nm"), reason="There is no nm.")
def test_it_needs_only_libm_and_keeps_no_state(folder):
    run("cc", *STRICT, "-O2", "-fno-pic", "-fno-stack-protector", "-c", "model.c", cwd=folder)
    symbols = [line.split()[-2:] for line in run("nm", "model.o", cwd=folder).splitlines()]
    needed = {name.removesuffix("f") for kind, name in symbols if kind == "U"}
    assert needed <= {"exp", "log", "sqrt", "sin", "floor", "memset", "memcpy"}
    assert {kind for kind, _ in symbols} <= {*"UTtRr"}


def test_a_build_that_would_lose_the_gaps_is_refused(folder):
    command = ["cc", "-ffast-math", "-fsyntax-only", "model.c"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert "NAN marks a gap" in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(
    not (find_spec("ziglang") and shutil.which("node")), reason="It needs ziglang and Node.js."
)
def test_it_runs_as_webassembly(classifier, folder):
    flags = ["--target=wasm32-wasi", "-O1", *STRICT, "-o", "main.wasm"]
    run(sys.executable, "-m", "ziglang", "cc", *flags, "main.c", "model.c", cwd=folder)
    script = """
        const wasi = new (require("wasi").WASI)({version: "preview1"});
        const module = new WebAssembly.Module(require("fs").readFileSync("main.wasm"));
        wasi.start(new WebAssembly.Instance(module, {wasi_snapshot_preview1: wasi.wasiImport}));
    """
    assert_prints_the_answers(run("node", "-e", script, cwd=folder), classifier)


def test_compiled_reads_any_row_as_assess_does_and_serves_threads(classifier, answer, visits):
    table = visits(300, seed=1)[0].astype({"size": object, "when": object})
    table.loc[0:4, "size"] = [None, 1e300, -np.inf, "51.5", np.float32(48)]
    table.loc[5:8, "city"] = ["Quito", " Graz", "LYON", np.nan]
    table.loc[9:12, "when"] = [None, "2021-03-04", "4 March 2021", pd.Timestamp("1931-03-01")]
    rows, expected = table.to_dict("records"), classifier.assess(table)
    assert_answers_as_assess(answer, rows, expected)
    assert set(expected.decision) == {"accept", "refer", "unfamiliar"}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, rows)) == [*map(answer, rows)]
    alone = pd.concat(map(classifier.assess, rows[:20]), ignore_index=True)
    pd.testing.assert_frame_equal(alone, expected[:20], rtol=1e-12)


def test_compiled_refuses_what_assess_refuses(answer, visits):
    table = visits(2, seed=1)[0]
    row = table.to_dict("records")[0]
    with pytest.raises(dubito.InputError, match="lacks the column 'age'"):
        answer({name: cell for name, cell in row.items() if name != "age"})
    with pytest.raises(dubito.InputError, match=r"'size' has 'large'.*not a number"):
        answer(row | {"size": "large"})
    with pytest.raises(dubito.InputError, match="one row, not 2"):
        answer(table)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("1/table-regressor", {"max_width": 5.0}),
        ("2/table-classifier", {"costs": {}, "refer_cost": 0.2, "per_class": True}),
        ("3/table-histogram", {"coverage": 0.8}),
        ("3/table-known-bad", {}),
        ("3/images-dun", {}),
        ("3/own-network", {}),
    ],
)
def test_every_kind_of_model_is_compiled(name, options, tmp_path):
    model, table = dubito.load(KEPT / f"{name}.dubito"), KEPT / f"{name}.rows.csv"
    X = pd.read_csv(table) if table.exists() else np.load(table.with_suffix(".npy"))
    rows = X.to_dict("records") if table.exists() else X
    assert_answers_as_assess(model.compiled(**options), rows, model.assess(X, **options))
    model.export_c(tmp_path / "model.c", **options)
    run("cc", *STRICT, "-c", "model.c", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")
@pytest.mark.parametrize("method", ["dun", "dropout", "ensemble", "laplace", "mimo", "nas"])
def test_every_method_passes_the_exports_own_check(fit, visits, method, tmp_path):
    table, _, values = visits(200, seed=0)
    model = fit(table, values, method, epochs=1, missing=(-200, "2020-06-01"))
    model.export_c(tmp_path / "model.c", quantiles=[0.95])
    assert "double q_0_95;" in (tmp_path / "model.h").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")
def test_a_table_with_the_users_own_network_is_compiled(fit, visits):
    table, labels, _ = visits(300, seed=0)
    table["note"] = [f"the {label} parcel came on day {i}" for i, label in enumerate(labels)]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.LazyLinear(8), torch.nn.ReLU(), torch.nn.Linear(8, 3)
    model = fit(table, labels, epochs=1, network=torch.nn.Sequential(*layers))
    rows = table[:40].copy()
    rows.loc[:2, "size"] = [np.inf, -np.inf, np.nan]
    assert_answers_as_assess(model.compiled(), rows.to_dict("records"), model.assess(rows))


@pytest.mark.parametrize(("negative", "positive"), [(1, 1), (1, 0), (0, 1)])
def test_either_infinity_is_told_in_c(negative, positive):
    graph = Graph()
    name = graph.input("x", tensor_type(np.float32), 4)
    name = graph.op("IsInf", name, detect_negative=negative, detect_positive=positive)
    graph.output("y", name, ["row", 4], tensor_type(bool))
    places = np.arange(4)[None]
    translation = operators.Translation(graph.serialise(), {"x": Term.of("x", places, np.float32)})
    translation.function.assign(Term.of("y", places, bool), translation.outputs["y"])
    tables, body, _ = translation.function.source()
    function = f"void run(const float *x, int *y) {{\n{body}}}\n"
    source = f"#include <math.h>\n#define ALIGNED\n{tables}{function}"
    x, y = np.array([-np.inf, np.inf, np.nan, 3e38], np.float32), np.empty(4, np.intc)
    built({"run.c": source}, ["cc"], tuned=False).run(x.ctypes, y.ctypes)
    assert y.tolist() == [negative, positive, 0, 0]


def test_names_and_levels_stay_text(fit, tmp_path):
    hostile = ['"); abort(); //', "*/ #error /*", "back\\", "??/", "%s {0} $@", "new\nline", "é中"]
    names = [*hostile, "int", "class", "NAN", "linux", "a b", "a_b", "A-B", "1", "", "row"]
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(hostile, 300) for name in names})
    model = fit(table, table["int"].map(lambda text: f"{text} */"), epochs=1)
    model.export_c(tmp_path / "2 of mine.c")
    run("cc", *STRICT, "-c", "2 of mine.c", cwd=tmp_path)
    run("cc", "-std=gnu11", "-Wall", "-Werror", "-fsyntax-only", "2 of mine.c", cwd=tmp_path)
    assert "void model_2_of_mine_assess(" in (tmp_path / "2 of mine.h").read_text()
    rows = table[:40].copy()
    for row, name in enumerate(names):
        rows.loc[row, name] = "new"
    found, expected = through_the_structs(model, rows), model.assess(rows)
    assert list(found["prediction"]) == list(expected.prediction)
    np.testing.assert_allclose(found["novelty_score"], expected.novelty_score, 1e-5, 1e-5)
    assert list(found["novelty_columns"][: len(names), 0]) == names


def test_both_exports_read_text_as_python_does(fit, served):
    rng = np.random.default_rng(0)
    levels = {"city": ["São Paulo", "New York", "İzmir", "Köln"], "grade": ["Aa b", "AA b", "7"]}
    table = pd.DataFrame({name: rng.choice(cells, 300) for name, cells in levels.items()})
    model = fit(table, rng.normal(size=300), epochs=1)
    common = [
        lambda x: unicodedata.normalize("NFD", x),
        *(lambda x, space=space: x.replace(" ", space) for space in ("\xa0", "  ", "\t")),
        *(form.format for form in ("{}\r", "{}\r\n", "  {}", "\ufeff{}", "{}.", "{}x", "")),
        *(str.upper, str.lower),
    ]
    rare = [
        lambda x: "\u3000 " + unicodedata.normalize("NFD", x).replace(" ", " \u2009") + "\u200b\n",
        lambda x: x.swapcase().replace("W", "\uff37"),
    ]

    def spelled(spellings):
        return pd.concat([table[:12].map(spelling) for spelling in spellings], ignore_index=True)

    served(model).assert_answers_as(model, spelled(common))
    rows = spelled(common + rare)
    found, expected = through_the_structs(model, rows), model.assess(rows)
    np.testing.assert_allclose(found["prediction"], expected.prediction, 1e-5, 1e-5)
    assert list(found["decision"]) == list(expected.decision)
    assert 0 < (expected.decision == "unfamiliar").mean() < 0.5


def test_a_value_that_one_row_had_is_not_written(fit, tmp_path):
    names = [f"town {row % 40}" for row in range(199)] + ["Hermitage"]
    fit(pd.DataFrame({"home": names}), np.arange(200) % 2).export_c(tmp_path / "model.c")
    source = (tmp_path / "model.c").read_text().lower()
    assert "town 7" in source
    assert "hermitage" not in source


def test_the_policy_is_recorded(classifier):
    code = CModel.of(classifier._model, classifier._model.policy(coverage=0.8))
    text = code.source.partition("model_policy[] = ")[2].partition(";")[0]
    assert json.loads(text[1:-1].encode().decode("unicode_escape"))["coverage"] == 0.8


def test_faulty_c_leaves_the_old_files(classifier, tmp_path, monkeypatch):
    for name in ("model.c", "model.h"):
        (tmp_path / name).write_text("old")
    monkeypatch.setitem(operators._ARITHMETIC, "Sqrt", "fabs~({0})")
    with pytest.raises(ExportError, match="C differs from the model"):
        classifier.export_c(tmp_path / "model.c")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def test_only_compiled_needs_a_compiler(classifier, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", os.fspath(tmp_path / "absent"))
    with pytest.raises(dubito.InputError, match="apt install gcc"):
        classifier.compiled()
    classifier.export_c(tmp_path / "model.c")
    assert (tmp_path / "model.c").read_bytes() == (folder / "model.c").read_bytes()


def test_what_is_not_covered_is_refused_by_name(classifier, tmp_path):
    with pytest.raises(dubito.InputError, match="on the backbone Sequential"):
        dubito.load(KEPT / "3/backbone.dubito").export_c(tmp_path / "model.c")
    for name in ("model.dubito", 'a".c'):
        with pytest.raises(dubito.InputError, match=r"ends in \.c"):
            classifier.export_c(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dubito.DubitoWarning")
def test_an_operator_that_is_not_covered_is_named(tmp_path):
    X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(3, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 2)
    model = dubito.wrap(torch.nn.Sequential(*layers), X, X[:, 0] > 0, random_state=0)
    with pytest.raises(dubito.InputError, match="operator LayerNormalization"):
        model.export_c(tmp_path / "model.c")


@pytest.mark.parametrize("extra", [[], ["a", "b"], {"a": 1, "b": 2}])
def test_a_list_beside_the_cells_of_a_record_is_not_taken_for_rows(classifier, answer, extra):
    row = PROGRAMS_ROWS.iloc[0].to_dict() | {"size": "55.0", "age": pd.NA}  # these need parsing
    expected = classifier.assess(row, reasons=True)
    for record in (row, {name.upper(): cell for name, cell in row.items()}):
        found = classifier.assess(record | {"tags": extra}, reasons=True)
        pd.testing.assert_frame_equal(found, expected)
        assert_answers_as_assess(
            answer, [record | {"tags": extra}], expected.drop(columns="reason")
        )
    assert len(classifier.assess(row | {"size": [55, 56]})) == 2


def test_a_column_keeps_its_own_name_and_the_header_shows_the_others():
    names = ["Age", "age", "price ($)", "price", "age_2", "年龄", "*/ ??/\\", "a\0b", "a\0c"]
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, len(names))), columns=names)
    config = dubito.Config(epochs=2)
    model = dubito.Regressor(method="plain", config=config, random_state=0).fit(X, X["age"])
    code = CModel.of(model._model, model._model.policy())
    members = {field.name: field.identifier for field in code.row}
    assert [members[name] for name in ("age", "price", "age_2")] == ["age", "price", "age_2"]
    assert len({*members.values()}) == len(names)
    assert '"price ($)"' in code.header
    assert '"年龄"' in code.header
    found = through_the_structs(model, X[:5])["prediction"]
    np.testing.assert_allclose(found, model.predict(X[:5]), atol=1e-5)
    assert model.assess(X[:1].assign(**{"a\0c": 1e4}))["novelty_columns"].item() == ("a\0c",)


@pytest.mark.parametrize(("version", "clock"), [(2, "UTC"), (3, "local time")])
def test_the_header_says_which_clock_a_date_goes_by(version, clock):
    model = dubito.load(KEPT / f"{version}/table-regressor.dubito")._model
    assert f"since 1970 in {clock}," in CModel.of(model, model.policy()).header


@pytest.mark.parametrize("name", ["model.cpp", "model.h", "model.C"])
def test_onnx_is_not_written_under_the_name_of_c(classifier, tmp_path, name):
    with pytest.raises(dubito.InputError, match=r"ends in \.c"):
        classifier.export_onnx(tmp_path / name)


def test_an_array_that_is_too_wide_is_refused_as_by_assess(classifier, answer):
    width = classifier.n_features_in_
    for call in (answer, classifier.assess):
        with pytest.raises(dubito.InputError, match=f"{width + 1} features, but .* {width} feat"):
            call(np.ones((1, width + 1)))
