"""A new network of the user's, on a table with terms."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

import dubito


@pytest.mark.slow
@pytest.mark.parametrize("columns", [["note"], ["note", "shop"]])
def test_a_column_without_terms_is_served_as_it_was_trained(columns):
    notes = [f"the {['red', 'blue', 'green'][i % 3]} parcel came on day {i}" for i in range(900)]
    X = pd.DataFrame({"note": notes, "shop": [f"S{i % 300}" for i in range(900)]})[columns]
    network = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 2))
    model = dubito.Classifier(
        method="plain", network=network, config=dubito.Config(epochs=1), random_state=0, n_jobs=1
    ).fit(X, np.arange(900) % 3 == 0)
    new, module = X[:3].assign(note=[None, "", notes[0]]), model.to_torch()
    rows = model._model.schema.read(new)[0]
    served = model._model.network.run(rows)[0].outputs
    np.testing.assert_allclose(served, module.components(*module.encode(new)), atol=1e-5)
