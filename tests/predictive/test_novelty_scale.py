"""One model's false alarms, and not only their mean over fits."""

import numpy as np
import pandas as pd

from dubito.data.table import TableSchema
from dubito.predictive.conformal import Design
from dubito.predictive.novelty.detector import SignalInputs, measure
from dubito.predictive.novelty.fitting import fit_detector


def test_the_ranks_of_new_rows_are_uniform_whichever_clusters_a_fit_finds():
    def rows(count):
        return pd.DataFrame({"x": rng.uniform(size=count), "level": rng.choice([*"abc"], count)})

    def seen(table):
        nothing = np.zeros((len(table), 1))
        return SignalInputs(nothing, nothing, nothing, table=table)

    shares = []
    for rng in map(np.random.default_rng, range(12)):
        schema, table, _ = TableSchema.learn(rows(1500), None, ())
        detector, _ = fit_detector(seen(table), Design.simple(1500), rng)
        new = seen(schema.read(rows(3000))[0])
        shares.append(
            (detector.ranks(detector.scores(measure(detector.signals, new))) > 0.8).mean()
        )
    assert np.abs(np.subtract(shares, 0.2)).max() < 0.05, shares
