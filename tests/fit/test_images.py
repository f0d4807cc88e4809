import copy
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits, load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d
from torch.utils.flop_counter import FlopCounterMode

from dubito.config import METHODS, Config
from dubito.data.encoded import EncodedImages
from dubito.data.targets import Labels, Quantity
from dubito.data.training import TrainingSet
from dubito.errors import InputError
from dubito.fit.budget import Budget, multiply_adds
from dubito.fit.images import chain_template, depth_template, joint_template
from dubito.fit.run import Run
from dubito.fit.training import Training
from dubito.methods.nas.space import Space
from dubito.nn import VariationalConv2d, inputs
from dubito.nn.augmentation import is_mirror_symmetric
from dubito.nn.conv_network import ConvNetwork, ImageEmbedding
from dubito.nn.freezing import freeze
from dubito.nn.inputs import ImageStore, ImageTensors
from dubito.nn.likelihoods import Categorical
from dubito.progress import Silent


@pytest.fixture(scope="module")
def digits():
    bunch = load_digits()
    return bunch.images / 16, bunch.target


@pytest.fixture(scope="module")
def few_digits(digits):
    return TrainingSet.prepare(digits[0][:500], digits[1][:500], target_type=Labels)


def narrow(architecture, **changes):
    hidden = [replace(layer, width=max(2, layer.width // 16)) for layer in architecture.hidden]
    return replace(architecture.with_hidden(hidden), **changes)


LENET, RESNET = (narrow(chain_template(name, 28)) for name in ("lenet", "resnet"))
UNPADDED = LENET.with_hidden([replace(layer, padded=False) for layer in LENET.hidden])
ARCHITECTURES = {
    "unpadded": replace(UNPADDED, bayesian_layers=1),
    "lenet ensemble": replace(LENET, members=3),
    "lenet, all Bayesian": replace(LENET, bayesian_layers=5),
    "resnet ensemble": replace(RESNET, members=2),
    "resnet, Bayesian from inside a block": replace(RESNET, bayesian_layers=6),
    "depth": narrow(depth_template("resnet", 64, 4)),
    "resnet50": narrow(depth_template("resnet50", 32, None)),
    "joint": narrow(joint_template("lenet", 28, 2), bayesian_layers=2),
}


def seeded():
    return torch.Generator().manual_seed(0)


def random_network(architecture):
    pixels = np.random.default_rng(0).integers(256, size=(20, 13, 18, 3), dtype=np.uint8)
    images, generator = ImageEmbedding(EncodedImages(pixels)), seeded()
    network = ConvNetwork(architecture, images, Categorical(3), generator).requires_grad_(False)
    for parameter in network.parameters():
        parameter += 0.02 * torch.randn(parameter.shape, generator=generator)
    batch = ImageTensors.of_stored(torch.from_numpy(pixels))
    network(batch)  # moves the batch norms' statistics
    return network.eval(), pixels, batch


def run_graph(network, pixels, draws):
    frozen = freeze(network, draws, seeded(), EncodedImages(pixels))
    outputs, features = onnxruntime.InferenceSession(frozen.graph).run(None, {"images": pixels})
    assert features.shape == (len(pixels), sum(frozen.feature_groups))
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_graph_equals_a_whole_pytorch_pass_for_each_draw(name):
    network, pixels, batch = random_network(ARCHITECTURES[name])
    draws, generator = 4 if network.architecture.bayesian_layers else 1, seeded()
    head = [dense.frozen(draws, generator) for dense in network.head]

    def variational(module):
        return [layer for layer in module.modules() if isinstance(layer, VariationalConv2d)]

    kernels = [layer.sample_weights(draws, generator=generator) for layer in variational(network)]
    passes = []
    for draw in range(draws):
        fixed = copy.deepcopy(network)
        for layer, drawn in zip(variational(fixed), kernels, strict=True):
            layer.mean.weight.copy_(drawn[draw])
        for dense, layer in zip(fixed.head, head, strict=True):
            for target, drawn in zip(
                (dense.mean.weight, dense.mean.bias), (layer.weight, layer.bias), strict=True
            ):
                target.copy_(drawn[:, 0, draw % layer.draws])
        passes.append(fixed(batch))
    expected = torch.cat(passes, dim=2).flatten(0, 2)
    assert expected.std(1).min() > 1e-5
    np.testing.assert_allclose(run_graph(network, pixels, draws), expected, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_a_pruned_network_keeps_its_adaption_layers():
    network, pixels, _ = random_network(ARCHITECTURES["depth"])
    whole = run_graph(network, pixels, 1)
    network.posterior.logits[1] = 9
    network.prune("mode")
    np.testing.assert_allclose(run_graph(network, pixels, 1), whole[:2], atol=1e-6)


def test_the_vae_is_augmented_as_published_and_not_otherwise(few_digits, problem_of):
    for effort, names in (("paper", {"shift", "rotate", "zoom", "noise"}), ("standard", set())):
        problem = problem_of(few_digits, effort=effort)
        assert set(problem.recipe.vae_augmentations) == names


def test_resnet50_has_its_known_size():
    images = ImageEmbedding(EncodedImages(np.zeros((2, 32, 32, 3), np.uint8)))
    network = ConvNetwork(chain_template("resnet50", 32), images, Categorical(10), seeded())
    assert sum(p.numel() for p in network.parameters()) == pytest.approx(23.52e6, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_reads_digits(fit, few_digits, digits, method):
    config = {"widths": [0.25 if method == "nas" else 0.5]} | (
        {"members": 2} if method == "ensemble" else {}
    )
    model = fit(few_digits, method, options={"augment": "none"}, epochs=12, **config)
    assert (model.predict(digits[0][500:800]) == digits[1][500:800]).mean() > 0.7
    assert bool(model.record.teacher) == (method == "auto")


@pytest.mark.slow
def test_regression_on_images(fit, digits):
    ink = digits[0].sum(axis=(1, 2))
    data = TrainingSet.prepare(digits[0][:500], ink[:500], target_type=Quantity)
    model = fit(data, "auto", epochs=8, widths=[0.5])
    assert np.corrcoef(model.predict(digits[0][500:]), ink[500:])[0, 1] > 0.8
    assert model.record.augmentations == ()


def test_images_on_disk_train_the_same_weights(fit, few_digits, monkeypatch):
    resident = fit(few_digits, "plain", epochs=1, widths=[0.25])
    monkeypatch.setattr(inputs, "_MOST_RESIDENT_BYTES", 0)
    assert fit(few_digits, "plain", epochs=1, widths=[0.25]).network.graph == resident.network.graph


@pytest.mark.slow
def test_a_broken_fit_on_images_resumes_exactly(fit, few_digits, tmp_path, monkeypatch):
    monkeypatch.setattr("dubito.fit.run.SAVE_INTERVAL", 0)

    class Interrupting(Silent):
        def update(self, stage, done):
            if stage == "training" and done > 0.5:
                raise KeyboardInterrupt

    options = {"checkpoint_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        fit(few_digits, "auto", progress=Interrupting(), options=options, epochs=1)
    resumed = fit(few_digits, "auto", options=options, epochs=1)
    assert resumed.network.graph == fit(few_digits, "auto", epochs=1).network.graph


@pytest.fixture
def space_of(few_digits, problem_of):
    def space_of(**options):
        problem = problem_of(few_digits, method="nas", **options)
        return Space.of(problem, Budget())

    return space_of


def test_only_the_published_search_may_sample_the_widest_path(few_digits, space_of):
    published, bounded = space_of(effort="paper"), space_of()
    shape, template = few_digits.inputs.shape, published.base
    assert multiply_adds(published.widest, shape) > 100 * multiply_adds(template, shape)
    assert published.allows is None
    assert bounded.allows(template)
    assert not bounded.allows(bounded.widest)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [({}, 3), ({"effort": "paper"}, 1), ({"config": Config(kernels=[1, 3])}, 1)],
)
def test_a_strided_kernel_skips_pixels_only_on_request(space_of, options, kernel):
    space = space_of(**options)
    assert space.architecture(space.cheapest).hidden[0].kernel == kernel


def test_the_cost_bound_leaves_wide_layers_their_kernels(space_of):
    space = space_of(config=Config(widths=[4]))
    wide = [replace(layer, width=4 * layer.width) for layer in space.base.hidden]
    assert space.allows(space.base.with_hidden(wide))


def test_mapped_images_are_not_read_into_memory(tmp_path):
    pixels = np.memmap(tmp_path / "pixels", np.uint8, "w+", shape=(4, 8, 8, 1))
    store = ImageStore(EncodedImages(pixels))
    pixels[2] = 255
    assert store.take(torch.tensor([2])).pixels.min() == 1


@pytest.mark.slow
def test_the_gate_controller_searches_convolutions(fit, few_digits):
    model = fit(
        few_digits, "nas", epochs=2, controller="gate", widths=[0.25, 0.5], template="resnet"
    )
    assert model.record.search[-1].entropy < 1


def test_digits_are_not_mirrored_and_scenery_is(few_digits):
    assert not is_mirror_symmetric(few_digits.inputs, few_digits.targets)
    photos = load_sample_images().images
    patches = [extract_patches_2d(p, (24, 24), max_patches=200, random_state=0) for p in photos]
    scenery = np.concatenate(patches)
    scenery[::2] = scenery[::2, :, ::-1]  # two photographs alone do lean one way
    assert is_mirror_symmetric(EncodedImages(scenery), np.arange(400) // 200)


def test_text_is_not_mirrored_wherever_it_stands():
    rng, pages = np.random.default_rng(0), []
    for _ in range(100):
        page = Image.new("L", (64, 32), 255)
        word = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 4))
        ImageDraw.Draw(page).text(tuple(rng.integers([36, 18]).tolist()), word, fill=0)
        pages.append(np.asarray(page)[..., None])
    assert not is_mirror_symmetric(EncodedImages(np.stack(pages)), np.arange(100) % 2)


def test_classes_that_are_each_others_mirror_are_not_mirrored(few_digits):
    threes = few_digits.inputs.take(few_digits.targets == 3).load()
    both = EncodedImages(np.concatenate([threes, threes[:, :, ::-1]]))
    assert not is_mirror_symmetric(both, np.arange(len(both)) // len(threes))


def test_options_for_the_wrong_kind_of_data_are_refused(fit, few_digits, labels):
    with pytest.raises(InputError, match="lenet, resnet"):
        fit(few_digits, "auto", template="mlp")
    with pytest.raises(InputError, match="this is a table"):
        fit(labels, "auto", options={"augment": ["flip"]})
    with pytest.raises(InputError, match="CUDA devices"):
        fit(few_digits, "plain", options={"device": "cuda:99"})


@pytest.mark.parametrize(("damage", "keeps_last"), [(0.0, True), (3.0, False)])
def test_the_last_weights_are_kept_unless_they_are_clearly_worse(
    few_digits, problem_of, damage, keeps_last
):
    problem = problem_of(few_digits, method="plain", config=Config(widths=[0.25]))
    schedule, generator = replace(problem.recipe, steps=60, batch_size=8), seeded()
    network, rows = (
        problem.network(problem.template, generator),
        (problem.training, problem.validation),
    )
    job = Run(0, Silent()).stage(
        lambda _: Training(network, rows, problem.loss, schedule, generator), 60
    )
    job.averaged.load_state_dict(job.best.state_dict())
    bias = job.averaged.head.output_layer.bias
    bias += damage * torch.arange(10)
    job.averaged.posterior.logits += 1  # marks these weights, and changes no answer
    job.conclude()
    assert job.best.posterior.logits.equal(job.averaged.posterior.logits) == keeps_last


@pytest.mark.parametrize("shape", [(8, 8), (9, 40), (28, 28), (32, 32, 3)])
def test_every_student_runs_at_its_counted_cost(problem_of, shape):
    pixels = np.random.default_rng(0).integers(256, size=(30, *shape), dtype=np.uint8)
    data = TrainingSet.prepare(pixels, np.arange(30) % 3, target_type=Labels)
    problem = problem_of(data, augment="none")
    students = problem.students()
    assert problem.template in students
    is_padded = all(layer.padded for student in students for layer in student.hidden)
    assert is_padded == (min(shape[:2]) < 28)  # small maps keep their padding
    for student in students:
        with FlopCounterMode(display=False) as counter:
            problem.network(student, seeded()).eval()(problem.training.inputs.take(torch.arange(1)))
        assert counter.get_total_flops() == 2 * multiply_adds(student, problem.images.shape, 3)
