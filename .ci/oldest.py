"""Prints each dependency at its declared lower bound, for pip. PyTorch is left out: its older
releases on PyPI are CUDA builds of several gigabytes."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, bound = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name != "torch":
        print(f"{name}=={bound}")
