from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from sklearn.datasets import load_digits

from dubito.config import Config, FitOptions
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.fit.pipeline import fit_model
from dubito.progress import Silent


@pytest.fixture(scope="module")
def digits():
    bunch = load_digits()
    return TrainingSet.prepare(bunch.images[:300] / 16, bunch.target[:300], target_type=Labels)


def ensemble(members):
    config = Config(members=members, epochs=3, widths=[0.25])
    return FitOptions(method="ensemble", config=config, seed=0, n_jobs=1)


@pytest.mark.slow
def test_another_process_trains_the_same_members_and_trials(digits, labels):
    trials = FitOptions(config=Config(epochs=2), seed=0, n_jobs=1)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        for data, options in ((digits, ensemble(2)), (labels, trials)):
            apart = fit_model(data, options, Silent(), executor=executor).model
            assert apart.network.graph == fit_model(data, options, Silent()).model.network.graph


@pytest.mark.slow
def test_a_member_answers_the_same_whatever_its_company(digits):
    two, three = (
        fit_model(digits, ensemble(members), Silent()).model.network.run(digits.inputs)[0].outputs
        for members in (2, 3)
    )
    np.testing.assert_allclose(three[:2], two, atol=1e-5)
    assert np.abs(two[0] - two[1]).max() > 0.01
