"""The graphs that the benchmarks rebuild from a model, against the model's own."""

import numpy as np
import pytest
from scipy.special import softmax

from dubito.sessions import open_session
from dubito_bench import internals
from dubito_bench.datasets import load_images, load_split
from dubito_bench.models import as_separate_graphs, cached_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::dubito.errors.DubitoWarning"),  # of the few rows
]


def test_the_bare_graph_keeps_the_members_and_drops_draws_and_depths(workspace):
    config = {"epochs": 1, "members": 2, "controller": "score"}
    model = cached_model(workspace, "loan", "auto", 0, "quick", config).model
    feeds = model.schema.read(load_split(workspace.data, "loan", 0).X_test[:3])[0].feeds()
    (outputs,) = open_session(internals.bare_graph(model)).run(None, feeds)
    assert outputs.shape == (2, 3, model.task.outputs)
    assert len(model.network.component_weights) > 2
    rebuilt = internals._untrained_network(model, members=2).state_dict()
    assert {name: tuple(value.shape) for name, value in rebuilt.items()} == {
        name: value.shape for name, value in model.network.parameters.items()
    }


def test_an_ensemble_as_separate_graphs_gives_its_uncalibrated_probabilities(workspace):
    config = {"epochs": 1, "members": 3, "widths": [0.25]}
    ensemble = cached_model(workspace, "mnist", "ensemble", 0, "quick", config).model
    images = load_images(workspace.data, "mnist", "test")[0]
    logits = ensemble.network.run(ensemble.schema.read(images)[0])[0].outputs
    separate = as_separate_graphs(ensemble, images)()
    np.testing.assert_allclose(separate.squeeze(), softmax(logits, axis=-1).mean(0), atol=1e-5)
