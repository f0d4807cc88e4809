import numpy as np
import pytest

from dubito import Classifier, Config
from dubito_bench import models
from dubito_bench.datasets import load_images
from dubito_bench.models import cached_model

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning")  # of the few rows


def cached(workspace, seed=3):
    return cached_model(workspace, "mnist", "plain", seed, "quick", {"epochs": 1})


@pytest.mark.slow
def test_a_model_is_fitted_once_and_is_that_of_the_public_call(workspace, monkeypatch):
    first = cached(workspace)
    assert min(first.cost[name] for name in ("fit_minutes", "cpu_minutes", "peak_mb")) > 0
    assert not first.path.with_suffix(".checkpoint").exists()
    monkeypatch.delattr(models, "_fit")
    assert cached(workspace).cost == first.cost

    X, y = load_images(workspace.data, "mnist", "train")
    public = Classifier(method="plain", effort="quick", config=Config(epochs=1), random_state=3)
    np.testing.assert_array_equal(
        public.fit(X, y).predict_proba(X), first.estimator.predict_proba(X)
    )


@pytest.mark.slow
def test_a_resumed_fit_claims_no_cost(workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(models, "write_atomically")
        with pytest.raises(NameError):
            cached(workspace)
    assert set(cached(workspace).cost) == {"fit_commit", "fit_hardware"}
