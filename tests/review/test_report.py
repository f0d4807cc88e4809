import os
import re
import shutil
import subprocess
import time
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest

import dubito
from dubito import Config
from dubito.config import FitOptions
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.job import Job, Parameters
from dubito.progress import Silent
from dubito.review.evidence import Evidence

pytestmark = pytest.mark.slow

NAME = '<script>document.title="owned"</script> $\\frac{$ 収入'
LABEL = '"><img src=x> {{ 7 * 7 }}'


class Page(HTMLParser):
    """The tags and the text of a page, as a browser would take them apart."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts += [" ".join(data.split())] if data.strip() else []

    def after(self, text, count):
        return self.texts[len(self.texts) - self.texts[::-1].index(text) :][:count]


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({NAME: rng.normal(size=rows), "noise": rng.normal(size=rows)})
    y = pd.Series(np.where(X[NAME] + rng.normal(0, 0.5, rows) > 0.5, LABEL, "well"), name="<b>y")
    return X.assign(patient_id=[f"PRIVATE-{seed}-{row}" for row in range(rows)]), y


@pytest.fixture(scope="module")
def model():
    X, y = patients(240, seed=0)
    repeats = np.r_[0:240, 0:10]
    settings = Config(epochs=10, learning_rate=0.02)
    classifier = dubito.Classifier(effort="quick", config=settings, random_state=0)
    return classifier.fit(X.iloc[repeats], y.iloc[repeats])


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "page.html"
    X, y = patients(200, seed=1)
    model.report(path, X, y, positive_label=LABEL, by=y.rename(NAME))
    return path


@pytest.fixture(scope="module")
def page(path):
    return Page(path.read_text(encoding="utf-8"))


def test_every_part_is_there_with_its_reading(page):
    titles = ["Reliability", "Risk and coverage", "Novelty", "Permutation importance"]
    titles += ["The network"]
    titles += ["Quality against cost", "Confusion matrix", "ROC curve", "Precision and recall"]
    titles += ["Cost against threshold"]
    others = ["Outliers made for the fit", "How the data was read", "Linear baseline"]
    others += ["Effect curves", "By subgroup", "95% interval", "Sign-off"]
    assert {*titles, *others, "Latency"} <= set(page.texts)
    assert [tag for tag, _ in page.tags].count("figcaption") == len(titles)
    assert any("10 rows with the same inputs" in text for text in page.texts)
    assert any(text.startswith("1. ") and text.endswith("(chosen)") for text in page.texts)
    assert page.after("Permutation importance", 1) == [NAME]


def test_the_scores_are_those_of_the_given_rows_and_label(page, model):
    X, y = patients(200, seed=1)
    called, true = model.predict(X) == LABEL, (y == LABEL).to_numpy()
    f1 = 2 * (called & true).sum() / (called.sum() + true.sum())
    these, low, high, held_out, linear = map(float, re.findall(r"[\d.]+", str(page.after("F1", 4))))
    assert low < these < high
    assert these == pytest.approx(f1, abs=1e-3)
    assert max(held_out, linear) < model.held_out_scores_["f1"] - 0.03  # that of the common label


def test_names_and_labels_stay_text_and_nothing_is_fetched(page):
    assert {NAME, LABEL, "<b>y"} <= set(page.texts)
    assert not {"script", "b", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(a["src"].startswith("data:image/svg") for _, a in page.tags if "src" in a)


def test_it_holds_no_row(path):
    assert "PRIVATE" not in path.read_text(encoding="utf-8")


def test_a_regressor_warns_of_a_leak_after_a_reload(tmp_path):
    X, _ = patients(200, seed=0)
    y = X["noise"] * 3 + 1
    dubito.Regressor(method="plain", config=Config(epochs=2)).fit(X, y).save(tmp_path / "model")
    with matplotlib.rc_context({"text.usetex": True}):  # the caller's settings must not apply
        dubito.load(tmp_path / "model").report(tmp_path / "page.html", X[:1], y[:1])
        assert matplotlib.rcParams["text.usetex"]
    texts = Page((tmp_path / "page.html").read_text(encoding="utf-8")).texts
    assert any(text.startswith("Column 'noise' alone explains 100%") for text in texts)
    assert "The search" not in texts


def test_the_papers_search_has_its_own_pictures(tmp_path):
    model = dubito.Classifier(
        config=Config(epochs=10, members=2, controller="score"), random_state=0
    )
    model.fit(*patients(120, seed=0)).report(tmp_path / "page.html", *patients(60, seed=1))
    texts = Page((tmp_path / "page.html").read_text(encoding="utf-8")).texts
    assert {"The search", "What the search rewarded", "Depth posterior"} <= set(texts)


def test_held_out_rows_are_answered_only_by_members_that_never_saw_them():
    X, y = patients(120, seed=0)
    data = TrainingSet.prepare(X, y, target_type=Labels)
    options = FitOptions(effort="quick", config=Config(epochs=2), seed=0)
    model, held_out = Job(Parameters(options), Silent(), time.monotonic()).train(data)
    outcomes = Evidence.of_held_out(model, data, held_out).outcomes
    nll = dubito.metrics.nll(outcomes.targets, outcomes.summary.probabilities)
    assert nll == pytest.approx(model.held_out_scores["nll"], abs=1e-7)
    assert nll != pytest.approx(Evidence.of_new_rows(model, X, y).scores["nll"], abs=1e-5)


# Runs in a page of its own, since the report allows no script, and measures the report in a frame.
PROBE = """<body><iframe width=%d></iframe><script>
const frame = document.querySelector("iframe");
frame.onload = () => {
  const page = frame.contentDocument, images = [...page.images];
  const drawn = images.filter(image => image.naturalWidth);
  document.body.textContent = `title=${page.title}; drawn=${drawn.length}/${images.length}; `
    + `overflow=${page.documentElement.scrollWidth > frame.width}`;
};
frame.src = "page.html";
</script>"""


def test_a_browser_draws_every_plot_within_a_narrow_window(path, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if browser is None:
        pytest.skip("needs Chromium on PATH")
    probe = path.with_name("probe.html")
    probe.write_text(PROBE % 420)
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += [f"user-data-dir={tmp_path}", "allow-file-access-from-files", "dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")  # Chromium refuses to start as root without it
    command = [browser, *(f"--{flag}" for flag in flags), probe.as_uri()]
    seen = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = re.search(r"title=Model report: &lt;b&gt;y; drawn=(\d+)/\1; overflow=false", seen)
    assert found, seen
    assert int(found[1]) >= 8
