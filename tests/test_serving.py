import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEFT_OUT = [
    *("jinja2", "joblib", "matplotlib", "onnxscript", "scipy"),
    *("sklearn", "threadpoolctl", "torch", "transformers"),
]


def test_the_install_for_serving_is_a_part_of_the_whole():
    whole, part = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "serving")
    )
    assert part["version"] == f"{whole['version']}+serving"
    assert set(part["dependencies"]) < set(whole["dependencies"])
    assert all(part[key] == whole[key] for key in ("name", "requires-python", "scripts"))


@pytest.mark.slow
def test_models_answer_without_the_libraries_that_train():
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({LEFT_OUT})); "
        "runpy.run_path(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, ROOT / "tests/serving.py"], check=True)
