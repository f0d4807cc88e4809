"""Tracing a module, finding its parts, and rebuilding it."""

import copy
import pickle
from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from dubito import DubitoWarning, InputError
from dubito.architecture import Layer
from dubito.fit.budget import multiply_adds
from dubito.nn.adapter import Adapter
from dubito.nn.anatomy import Anatomy
from dubito.nn.inputs import AsGiven, PlainTensors
from dubito.nn.likelihoods import Categorical
from dubito.nn.network import Sampling
from dubito.nn.own_network import OwnNetwork
from dubito.nn.program import trace as trace_adapter
from dubito.runtime.file import Codec


def trace(module, x):
    return trace_adapter(Adapter.of(module), [x])


@pytest.fixture(scope="session")
def traced(zoo):
    @cache
    def anatomy_of(name):
        module, x = zoo(name)
        return module, x, Anatomy.of(trace(module, x[:3]), [x], has_classes=True)

    return anatomy_of


def rebuilt(anatomy, architecture):
    parts = (architecture, AsGiven(), Categorical(3), torch.Generator().manual_seed(0))
    return OwnNetwork(*parts, anatomy=anatomy, batch_of=PlainTensors, log_noise=0.0).eval()


def with_exits(anatomy, **changes):
    exits = tuple(block.layers for block in anatomy.blocks)
    return replace(anatomy.architecture, exits=exits, **changes)


def scaled(architecture, factor):
    layers = [Layer(round(factor * layer.width), layer.activation) for layer in architecture.layers]
    return architecture.with_hidden(layers)


def probabilities_of(module, x):
    x = x.to(next(module.parameters()).dtype) if x.is_floating_point() else x
    output = copy.deepcopy(module).eval()(x.clone())
    output = output["logits"] if hasattr(output, "keys") else output
    output = (output[0] if isinstance(output, tuple) else output).float()
    return output if output.sum(1).allclose(torch.ones(())) else output.softmax(1)


@pytest.mark.slow
def test_wider_and_with_exits_it_still_computes_the_modules_function(traced, any_name):
    module, x, anatomy = traced(any_name)
    assert module.training  # as the caller left it
    architecture = scaled(with_exits(anatomy, bayesian_layers=1), 1.5)
    network = pickle.loads(pickle.dumps(rebuilt(anatomy, architecture)))
    for rows in (x, x[:1]):
        deepest = network(PlainTensors(rows))[0, -1, 0]
        assert_close(deepest.softmax(1), probabilities_of(module, rows))


@pytest.mark.slow
def test_every_weight_on_a_bayesian_path_gets_a_gradient(traced, any_name):
    _, x, anatomy = traced(any_name)
    architecture = with_exits(anatomy, bayesian_layers=min(3, len(anatomy.layers) + 1))
    network = rebuilt(anatomy, architecture).train()
    outputs = network(PlainTensors(x), Sampling(torch.Generator().manual_seed(0), draws=4))
    assert outputs.shape == (1, len(anatomy.blocks), 4, len(x), 3)
    outputs.square().sum().backward()
    untouched = {name for name, weight in network.named_parameters() if weight.grad is None}
    fixed = {f"body.input_block.stored.first.{name}" for name in ("weight", "bias")}  # `no_grad`
    fixed = fixed if any_name == "shared" else set()
    assert untouched == {"log_noise", "body.posterior.logits", *fixed}


@pytest.mark.parametrize(
    ("name", "resizable", "exits"),
    [
        ("resnet", ["blocks.0.conv1", "blocks.1.conv1", "blocks.2.conv1"], [1, 3, 6, 8]),
        ("lenet", ["conv1", "fc1"], [1, 2, 3]),
        ("tokens", ["encoder.layers.0.linear1", "encoder.layers.1.linear1"], [2, 4, 6, 8]),
        ("patches", ["encoder.layers.0.linear1", "encoder.layers.1.linear1"], [1, 3, 5, 7, 9]),
        ("signals", [], [1, 2, 3]),
        ("shared", [], [5]),
    ],
)
@pytest.mark.slow
def test_blocks_and_free_widths_are_found(traced, name, resizable, exits):
    *_, anatomy = traced(name)
    assert [site.name for site in anatomy.architecture.sites if site.is_resizable] == resizable
    assert [block.layers for block in anatomy.blocks] == exits


def test_an_exit_is_the_module_without_its_later_blocks(traced):
    module, x, anatomy = traced("patches")
    shorter = copy.deepcopy(module)
    del shorter.encoder.layers[1]
    network = rebuilt(anatomy, with_exits(anatomy))
    weights = sum(weight.numel() for weight in network.parameters())
    network.prune(2)
    assert_close(network(PlainTensors(x))[0, -1, 0].softmax(1), probabilities_of(shorter, x))
    dropped = sum(weight.numel() for weight in module.encoder.layers[1].parameters())
    assert weights - sum(weight.numel() for weight in network.parameters()) == dropped + 2
    assert Codec().decode(Codec().encode(network.architecture)) == network.architecture


@pytest.mark.parametrize("name", ["resnet", "mlp", "tokens"])
def test_a_narrow_path_is_the_narrow_network(traced, name):
    _, x, anatomy = traced(name)
    narrow = scaled(anatomy.architecture, 0.5)
    narrow = narrow.with_hidden([replace(layer, activation="elu") for layer in narrow.layers])
    # Each layer is ranked by the next one's weights, so only one may narrow for the two to agree.
    first = next(i for i, site in enumerate(narrow.sites) if site.is_resizable)
    narrow = narrow.with_hidden(
        [*narrow.layers[: first + 1], *anatomy.architecture.layers[first + 1 :]]
    )
    shared = rebuilt(anatomy, scaled(anatomy.architecture, 1.5))
    on_path, alone = (
        shared(PlainTensors(x), None, narrow),
        rebuilt(anatomy, narrow)(PlainTensors(x)),
    )
    assert_close(on_path, alone)
    assert not on_path.allclose(shared(PlainTensors(x)), atol=1e-3)


def test_narrowing_drops_the_channels_that_nothing_reads():
    module = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    module[2].weight.data[:, ::2] = 0
    x = torch.randn(5, 4)
    anatomy = Anatomy.of(trace(module, x), [x], has_classes=True)
    narrow = rebuilt(anatomy, scaled(anatomy.architecture, 0.5))
    assert_close(narrow(PlainTensors(x))[0, 0, 0], module(x))


@pytest.mark.parametrize("tail", [1, 2, 3])
def test_the_trunk_runs_once_and_the_cost_is_counted(traced, tail):
    _, x, anatomy = traced("resnet")
    architecture = scaled(replace(anatomy.architecture, bayesian_layers=tail), 0.5)
    frozen = rebuilt(anatomy, architecture).frozen(5, torch.Generator().manual_seed(0))
    with FlopCounterMode(display=False) as counter:
        outputs, _ = frozen(x[:1])
    assert counter.get_total_flops() == 2 * multiply_adds(architecture, (1, 1, 1), 3, draws=5)
    assert len(outputs.flatten(1).unique(dim=0)) == 5


@torch.no_grad()
def test_frozen_draws_follow_the_training_distribution(traced):
    _, x, anatomy = traced("mlp")
    network = rebuilt(anatomy, replace(anatomy.architecture, bayesian_layers=3, dropout=0.2))
    generator = torch.Generator().manual_seed(0)
    sampled = network(PlainTensors(x), Sampling(generator, 1500))[0, 0]
    frozen, _ = network.frozen(1500, generator)(x)
    assert_close(frozen.mean(0), sampled.mean(0), atol=0.03, rtol=0)
    assert_close(frozen.std(0), sampled.std(0), atol=0, rtol=0.15)


def test_in_training_batch_norm_learns_as_the_modules_does(traced):
    module, x, anatomy = traced("resnet")
    module, network = copy.deepcopy(module).train(), rebuilt(anatomy, anatomy.architecture).train()
    assert_close(network(PlainTensors(x))[0, 0, 0], module(x))
    learnt = network.body.input_block.stored.get_buffer("blocks.1.bn2.running_var")
    assert_close(learnt, module.blocks[1].bn2.running_var)


class Step(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        return self.step(x)


def in_training(module, x):
    anatomy = Anatomy.of(trace(module, x[:5]), [x], has_classes=True)
    return rebuilt(anatomy, anatomy.architecture).train()


def drawn(network, x, seed=0):
    return network(PlainTensors(x), Sampling(torch.Generator().manual_seed(seed)))[0, 0, 0]


class Attention(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.layer, self.need_weights = (
            nn.MultiheadAttention(4, 2, 0.4, batch_first=True),
            need_weights,
        )

    def forward(self, x):
        return self.layer(x, x, x, need_weights=self.need_weights)


class Fixed(nn.Dropout):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(4, 4, 2, dropout=0.4, batch_first=True),
        lambda: nn.GRU(4, 4, 2, dropout=0.4, batch_first=True),
        lambda: Attention(need_weights=True),
        lambda: Attention(need_weights=False),
        lambda: nn.Sequential(nn.AlphaDropout(0.2), Fixed(0.5), Step(lambda x: [x])),
    ],
)
@pytest.mark.slow
def test_it_is_as_random_in_training_as_the_module_is(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(make(), Step(lambda outputs: outputs[0][:, -1]), nn.Linear(4, 3))
        some = torch.randn(5, 3, 4)
        x = some[:1].repeat(4000, 1, 1)
        expected = module.train()(x)
    network, state = in_training(module, some), torch.get_rng_state()
    found = drawn(network, x)
    assert_close(found.std(0), expected.std(0), atol=0, rtol=0.1)
    assert found.equal(drawn(network, x))
    assert not found.equal(drawn(network, x, seed=1))
    assert torch.get_rng_state().equal(state)
    assert_close(drawn(network.eval(), some), module.eval()(some))


def test_a_recurrent_layer_is_told_that_it_trains(traced):
    """cuDNN refuses a backward pass otherwise."""
    (call,) = (call for call in traced("recurrent")[2].program.calls.values() if call.op == "lstm")
    assert (call.args[6], call.training) == (False, {6: True})


def test_batch_norm_without_a_momentum_learns_its_statistics():
    module = nn.Sequential(nn.BatchNorm1d(4, momentum=None), nn.Linear(4, 3))
    x = 100 + 10 * torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    network = in_training(module, x)
    for _ in range(150):
        drawn(network, x)
    module(x)
    assert_close(drawn(network.eval(), x), module.eval()(x), atol=1e-2, rtol=0)


@pytest.mark.parametrize("cut", [torch.no_grad()(torch.relu), torch.detach])
def test_weights_that_pytorch_would_not_train_stay_fixed(cut):
    module = nn.Sequential(nn.Linear(4, 4), Step(cut), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))
    network = in_training(module, torch.randn(5, 4))
    stored = dict(network.named_parameters())
    trains = {name.partition("stored.")[2] for name in stored if stored[name].requires_grad}
    assert trains - {""} == {"2.weight", "2.bias"}


class Noisy(nn.Module):
    def forward(self, x):
        return x + 1e-6 * torch.randn_like(x) if self.training else x


def test_what_training_leaves_out_is_warned_of():
    module, x = nn.Sequential(Noisy(), nn.Dropout(0.5), nn.Linear(4, 3)), torch.randn(5, 4)
    with pytest.warns(DubitoWarning, match="trains without that"):
        network = in_training(module, x)
    assert not drawn(network, x).equal(drawn(network, x, seed=1))
    assert_close(drawn(network.eval(), x), module.eval()(x))


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (Step(lambda x: x if x.sum() > -99 else -x), r"traced, in layer '1' \(Step\).*torch.where"),
        (Step(lambda x: torch.tensor(x.tolist())), r"cannot be traced"),
        (Step(lambda x: nn.functional.dropout(x, 0.5)), "random even in evaluation"),
        (Step(lambda x: x - x.mean(0)), "depends on the other rows"),
        (Step(lambda x: x[:, :, None] * x[:, None]), r"shape \(5, 4, 4\)"),
        (Step(lambda x: x.argmax(1)), "as floats"),
        (nn.Linear(9, 2), r"shape \(5, 4\), in layer '1' \(Linear\)"),
    ],
)
def test_a_module_that_cannot_be_served_is_refused(layer, complaint):
    with pytest.raises(InputError, match=complaint):
        trace(nn.Sequential(nn.Linear(4, 4), layer), torch.randn(5, 4))
