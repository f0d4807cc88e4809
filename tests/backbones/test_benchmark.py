from dataclasses import replace

import numpy as np
import pytest

from dubito.config import Config
from dubito_bench.results import Results
from dubito_bench.running import execute
from dubito_bench.suite import Workspace
from dubito_bench.suites import load_suite

pytestmark = pytest.mark.slow


def test_the_benchmark_scores_both_sides_on_images_that_neither_saw(backbone, photos, tmp_path):
    def save(name, images, labels):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(tmp_path / name, images=images, labels=np.unique(labels, return_inverse=True)[1])

    X, y = photos(90)
    save("cifar10/train.npz", X[:60], y[:60])
    save("cifar10/test.npz", X[60:], np.r_[y[60:84], y[83:89]])  # the last six labels are wrong
    save("svhn/test.npz", np.maximum(X[0::3], X[1::3]), y[::3])
    suite = load_suite("backbone")
    run = next(iter(suite.runs("reduced")))
    short = {"fit": {"backbone": backbone, "effort": "quick", "config": Config(epochs=10)}}
    tiny = replace(run, measure=lambda *given, **usual: run.measure(*given, **usual | short))
    record = execute(tiny, "reduced", Workspace(data=tmp_path, work=tmp_path))
    assert record.figures["accuracy"] == record.figures["linear_accuracy"] == 0.8
    assert record.figures["ood_auroc"] > 0.9
    assert "| dubito | 0.8000 |" in suite.report(Results("reduced", (record,)))
