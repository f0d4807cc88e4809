"""The search on images: its space, its race, and the teaching of the winner."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import rel_entr, softmax
from sklearn.datasets import load_digits
from torch.utils.flop_counter import FlopCounterMode

from dubito.config import Config
from dubito.data.targets import Labels
from dubito.data.training import TrainingSet
from dubito.fit.candidates import Outcome, train
from dubito.fit.cost import work
from dubito.fit.run import Run
from dubito.methods.auto import images, joint
from dubito.methods.auto.image_space import ImageSpace
from dubito.nn.augmentation import Augmentation
from dubito.nn.inputs import ImageTensors
from dubito.nn.objectives import Teaching, TrainingLoss
from dubito.progress import Silent


@pytest.fixture(scope="module")
def space_of(problem_of):
    def space_of(shape, rows=60, **config):
        pixels = np.random.default_rng(0).integers(256, size=(rows, *shape), dtype=np.uint8)
        data = TrainingSet.prepare(pixels, np.arange(rows) % 3, target_type=Labels)
        problem = problem_of(data, config=Config(**config), augment="none")
        return ImageSpace.of(problem, joint.design(problem).space.template, draws=10)

    return space_of


@pytest.mark.parametrize("shape", [(28, 28), (32, 32, 3)])
def test_the_entrants_span_a_quarter_to_four_times_the_template(space_of, shape):
    space = space_of(shape)
    entrants = space.entrants()
    costs = [space.cost(entrant) for entrant in entrants]
    assert entrants[0] == space.template
    assert 0.25 <= min(costs) < 0.36
    assert 2.8 < max(costs) <= 4
    assert len({entrant.hidden[0].stride for entrant in entrants}) > 1
    assert {entrant.hidden[0].padded for entrant in entrants} == {True, False}


@pytest.mark.parametrize("shape", [(8, 8), (9, 40), (28, 28), (13, 13, 3)])
def test_every_entrant_runs_at_its_counted_cost(space_of, shape):
    space = space_of(shape)
    problem, batch = space.problem, space.problem.training.take(torch.arange(1)).inputs
    for entrant in space.entrants():
        network = problem.network(entrant, torch.Generator()).eval()
        with FlopCounterMode(display=False) as counter:
            network(batch)
        flops = counter.get_flop_counts()["Global"][torch.ops.aten.convolution]
        assert flops == 2 * work(entrant, problem.images.shape).convolutional


def test_named_widths_keep_the_rest_of_the_size(space_of):
    lone = space_of((28, 28), widths=[1], activations=["relu"])
    assert lone.entrants() == [lone.template]
    entrants = space_of((28, 28), widths=[0.25, 3]).entrants()
    assert [(e.hidden[1].width, e.hidden[0].stride, e.depth) for e in entrants] == [
        (96, 2, 1),
        (8, 2, 1),
    ]


@pytest.mark.parametrize(
    ("teacher_nll", "gain", "least", "most"),
    [(0.03, 0.3, 0.25, 0.36), (0.8, 0.02, 0.25, 0.36), (0.8, 0.5, 1.4, 2)],
)
def test_an_easy_task_gets_a_tiny_network_and_a_hard_one_a_large(
    space_of, monkeypatch, teacher_nll, gain, least, most
):
    space, spent = space_of((28, 28)), []

    def distilled(candidate, *_):
        cost = space.cost(candidate.architecture)
        spent.append(cost * candidate.schedule.steps)
        return Outcome({}, 0.2 * cost**-gain, np.inf)

    monkeypatch.setattr(images, "_distilled", distilled)
    usual, teacher = joint.design(space.problem).candidates[0], Teaching([], teacher_nll)
    race = images.Halving(space, Run(0, Silent()), usual, teacher, None, images._COST_WEIGHT)
    winner = race.winner(space.entrants(), work=1_000)
    assert least <= space.cost(winner) <= most
    assert len(spent) == 11 + 3
    assert sum(spent) == pytest.approx(3 * 1_000, rel=0.02)
    assert race.finalists(winner)[0].architecture == winner.summary()


def test_the_teacher_has_most_of_the_loss(space_of):
    problem = (space := space_of((8, 8))).problem
    shape = replace(space.template.pruned(0), bayesian_layers=0)
    student, teacher = (
        problem.network(shape, torch.Generator().manual_seed(seed)).eval() for seed in (0, 1)
    )
    with torch.no_grad():
        teacher.head.output_layer.bias += torch.tensor([3.0, 0.0, -1.0])
        batch = problem.training.take(torch.arange(20))
        plain, taught = (
            float(TrainingLoss(teacher=each)(student, shape, batch, 20, torch.Generator()))
            for each in (None, Teaching([teacher], 0.0))
        )
        p, q = (softmax(n(batch.inputs)[0, 0, 0].numpy() / 2, axis=1) for n in (teacher, student))
    assert taught == pytest.approx(0.3 * plain + 0.7 * 4 * rel_entr(p, q).sum(1).mean(), rel=1e-4)


@pytest.mark.parametrize(
    ("teacher_nll", "until", "taught"), [(0.0, 1.0, 10), (0.0, 0.3, 3), (99.0, 1.0, 0)]
)
def test_a_teacher_leaves_when_its_share_is_over_or_it_is_passed(
    space_of, teacher_nll, until, taught
):
    problem = (space := space_of((8, 8))).problem
    usual, run, lessons = joint.design(problem).candidates[0], Run(0, Silent()), []
    network = problem.network(space.start, torch.Generator()).eval()
    network.register_forward_hook(lambda *_: lessons.append(1))
    loss = replace(usual.schedule.loss, teacher=Teaching([network], teacher_nll, until))
    student = replace(usual, schedule=replace(usual.schedule, steps=10, loss=loss))
    train(problem, run, "student", student, 1.0)
    assert len(lessons) == taught


def test_a_share_of_a_batch_is_augmented():
    batch = ImageTensors(torch.rand(40, 1, 8, 8, generator=torch.Generator().manual_seed(0)))
    changed = Augmentation(("brightness",))(batch, torch.Generator().manual_seed(0), share=0.25)
    assert (changed.pixels != batch.pixels).flatten(1).any(1).sum() == 10


def test_a_network_that_cannot_memorise_is_restrained_less(space_of):
    space = space_of((28, 28))
    usual, entrants = joint.design(space.problem).candidates[0], space.entrants()
    tiny, large = min(entrants, key=space.cost), max(entrants, key=space.cost)
    many = SimpleNamespace(
        training=range(50_000),
        **{name: getattr(space.problem, name) for name in ("images", "likelihood", "settings")},
    )
    small, big = (
        images._suited(usual, shape, replace(space, problem=many), None).schedule
        for shape in (tiny, large)
    )
    assert small.weight_decay < big.weight_decay == usual.schedule.weight_decay
    assert small.loss.augmented_share < big.loss.augmented_share == 1
    assert small.steps > usual.schedule.steps > big.steps


@pytest.mark.slow
def test_a_searched_fit_reads_digits_and_resumes_exactly(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_FEWEST_STEPS", 2)
    digits = load_digits()
    X, y = digits.images / 16, digits.target
    data = TrainingSet.prepare(X[:500], y[:500], target_type=Labels)
    options = {"checkpoint_dir": tmp_path, "augment": "none"}
    model = fit(data, "auto", options=options, epochs=12)
    assert (model.predict(X[500:800]) == y[500:800]).mean() > 0.8
    assert len(model.record.finalists) > 2
    assert [part.name for part in model.record.teacher] == ["teacher 1"]

    for stage in [*tmp_path.glob("student-*-final*"), *tmp_path.glob("training*")]:
        stage.unlink()
    assert fit(data, "auto", options=options, epochs=12).network.graph == model.network.graph
