from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial import KDTree

from dubito.data.table import TableSchema
from dubito.fit.training import Batches
from dubito.nn.inputs import TableTensors
from dubito.nn.outliers import TableVAE


@pytest.fixture(scope="module")
def trained():
    rng = np.random.default_rng(0)
    t = rng.normal(size=600)
    curve = np.column_stack([t, t**2, np.sin(2 * t), t]) + 0.05 * rng.normal(size=(600, 4))
    frame = pd.DataFrame(curve, columns=list("abcd")).assign(side=np.where(t > 0, "up", "down"))
    table = TableSchema.infer(frame).encode(frame)
    generator = torch.Generator().manual_seed(0)
    vae, rows = TableVAE(table, 128, generator), TableTensors.of(table)
    optimiser, batches = torch.optim.Adam(vae.parameters(), 2e-3), Batches(600, 128)
    for _ in range(400):
        optimiser.zero_grad()
        vae.negative_elbo(rows.take(batches.draw(generator)), generator).backward()
        optimiser.step()
    return SimpleNamespace(vae=vae, source=rows)


def test_the_outliers_distance_from_the_data_rises_with_beta(trained):
    tree = KDTree(trained.source.numbers)
    distances = []
    for beta in (0.0, 0.5, 1.0, 2.0, 4.0):
        outliers = trained.vae.outliers(trained.source, beta, torch.Generator().manual_seed(1))
        distances.append(tree.query(outliers.numbers)[0].mean())
    assert distances == sorted(distances)
    assert distances[-1] > 5 * distances[0]


def test_categories_decode_to_valid_levels(trained):
    generator = torch.Generator().manual_seed(1)
    near, far = (trained.vae.outliers(trained.source, beta, generator).codes for beta in (0.0, 5.0))
    assert (near == trained.source.codes).float().mean() > 0.85
    assert far.unique().tolist() == trained.source.codes.unique().tolist()
