from pathlib import Path

from dubito_bench.page import figures_page
from dubito_bench.suites import NAMES, load_suite

ROOT = Path(__file__).parents[2]


def test_the_page_is_what_the_results_give():
    suites = {name: load_suite(name) for name in NAMES}
    page = (ROOT / "docs/figures.md").read_text(encoding="utf-8")
    assert page == figures_page(ROOT / "results", suites, ROOT / "docs"), (
        "run: dubito bench figures"
    )


def test_every_file_of_results_belongs_to_a_suite():
    assert {path.stem for path in ROOT.glob("results/*.jsonl")} <= set(NAMES)
