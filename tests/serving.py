"""What an install for serving must do, and must refuse. It needs no pytest: `.ci/run` runs it in
such an install, and `test_serving.py` with the other libraries hidden."""

import io
import shutil
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import dubito
from dubito.cli import main

REMEDY = "run `pip install .`"
KEPT = Path(__file__).parent / "formats"
MODEL, ROWS = (KEPT / f"2/table-classifier{ending}" for ending in (".dubito", ".rows.csv"))


def command(*arguments):
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.buffer.getvalue().decode(), err.getvalue()


def refusal(method, *arguments):
    try:
        method(*arguments)
    except dubito.InputError as error:
        return str(error)
    return "It was not refused."


assert not any(map(find_spec, ["torch", "sklearn", "scipy", "matplotlib"]))

for path in sorted(KEPT.glob("*/*.dubito")):
    table = path.with_suffix(".rows.csv")
    rows = pd.read_csv(table) if table.exists() else np.load(path.with_suffix(".rows.npy"))
    expected = pd.read_json(path.with_suffix(".answers.json"), lines=True)
    answers = dubito.load(path).assess(rows, reasons=True)
    assert list(answers["decision"] == "unfamiliar") == list(expected["decision"] == "unfamiliar")

model, rows = dubito.load(MODEL), pd.read_csv(ROWS)
assert len(model.assess(rows, max_error=0.3)) == len(model.explain(rows)) == len(rows)
labels = model.predict(rows)
if shutil.which("cc"):
    assert model.compiled()(rows.to_dict("records")[0])["prediction"] == labels[0]
for method in (model.fit, model.calibrate, model.score, dubito.Regressor().fit):
    assert REMEDY in refusal(method, rows, labels), method
assert REMEDY in refusal(model.drift, rows)
assert REMEDY in refusal(model.report, "report.html", rows, labels)
assert REMEDY in refusal(lambda: dubito.nn)

status, out, _ = command("predict", MODEL, ROWS)
assert (status, list(pd.read_csv(io.StringIO(out))["prediction"])) == (0, list(labels))
with TemporaryDirectory() as folder:
    for arguments in (["--help"], ["show", MODEL], ["export", MODEL, "-o", f"{folder}/m.onnx"]):
        assert command(*arguments)[0] == 0, arguments
    for arguments in (["fit", ROWS, "-o", f"{folder}/m.dubito"], ["drift", MODEL, ROWS]):
        status, out, err = command(*arguments)
        assert (status, out, REMEDY in err) == (2, "", True), err
