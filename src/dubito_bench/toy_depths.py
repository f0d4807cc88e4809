"""The talk's two studies of the depth posterior.

They watch it during training and compare it with networks of one depth, so they train
`dubito.nn.DepthUncertainty` as its authors did: on all rows at once, by SGD with momentum.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from dubito import metrics
from dubito.config import DepthPrior
from dubito.fitting.devices import torch_settings
from dubito.nn import DepthUncertainty
from dubito.predictive.class_mixture import ClassMixture
from dubito_bench import toy_sets
from dubito_bench.depths import depth_figures
from dubito_bench.harness.suite import Figures, Workspace

_READINGS = 40
_SPIRAL_ROWS, _SPIRAL_TEST_ROWS, _SPIRAL_WIDTH = 200, 1_800, 20
_LARGEST_GRADIENT = 5.0


def objective_course(workspace: Workspace, seed: int, objective: str, steps: int) -> Figures:
    """Five blocks on the wiggle, trained on the `elbo` or on the `marginal` likelihood."""
    points = toy_sets.curve("wiggle", seed)
    x, y = (_standardised(values) for values in (points.x[:, None], points.y))
    course: dict[str, list[object]] = {"steps": [], "evidence": [], "posteriors": []}
    with _repeatable(seed):
        network, log_std = _network(1, 100, 1, 5, "uniform"), nn.Parameter(torch.zeros(()))
        posterior = network.posterior
        bound = posterior.elbo if objective == "elbo" else posterior.marginal_likelihood
        optimiser = torch.optim.SGD([*network.parameters(), log_std], lr=0.01, momentum=0.9)
        for step in range(1, steps + 1):
            log_likelihood = Normal(network(x)[..., 0], log_std.exp()).log_prob(y)  # [depth, row]
            _descend(optimiser, -bound(log_likelihood, len(y)))
            if step % max(1, steps // _READINGS) == 0:
                if objective == "marginal":
                    posterior.set_exact(log_likelihood)
                evidence = posterior.marginal_likelihood(log_likelihood, len(y))
                course["steps"].append(step)
                course["evidence"].append(evidence.item())
                course["posteriors"].append(posterior.probs.detach().numpy().round(3))
    entropy = Categorical(posterior.probs).entropy().item()
    return course | {"final_evidence": course["evidence"][-1], "effective_depths": np.exp(entropy)}


def spiral_search(workspace: Workspace, seed: int, blocks: int, steps: int) -> Figures:
    """A network with a posterior over its depths."""
    with _repeatable(seed):
        network = _network(2, _SPIRAL_WIDTH, 2, blocks, "decaying")
        logits, labels = _on_spirals(network, network.posterior.elbo, seed, steps)
    q = network.posterior.probs.detach().double().numpy()
    return depth_figures(ClassMixture(logits.numpy(), q), labels.numpy())


def spiral_baseline(workspace: Workspace, seed: int, blocks: int, steps: int) -> Figures:
    """The same network, trained and used at its full depth only."""
    with _repeatable(seed):
        network = _network(2, _SPIRAL_WIDTH, 2, blocks, "uniform")
        logits, labels = _on_spirals(network, lambda each, _: each[-1].mean(), seed, steps)
    probabilities = logits[-1].double().softmax(1).numpy()
    return {
        "accuracy": metrics.accuracy(labels.numpy(), probabilities),
        "nll": metrics.nll(labels.numpy(), probabilities),
    }


def _on_spirals(
    network: DepthUncertainty, objective: Callable[[Tensor, int], Tensor], seed: int, steps: int
) -> tuple[Tensor, Tensor]:
    """Train, and give the logits [depth, row, class] and the labels of fresh points."""
    points, arms = toy_sets.spirals(np.random.default_rng(seed), _SPIRAL_ROWS + _SPIRAL_TEST_ROWS)
    sizes = [_SPIRAL_ROWS, _SPIRAL_TEST_ROWS]
    (x, x_test), (y, y_test) = (
        torch.tensor(points).float().split(sizes),
        torch.tensor(arms).split(sizes),
    )
    optimiser = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.5)
    for _ in range(steps):
        _descend(optimiser, -objective(Categorical(logits=network(x)).log_prob(y), len(y)))
    with torch.no_grad():
        return network.eval()(x_test), y_test


def _network(
    inputs: int, width: int, outputs: int, blocks: int, prior: DepthPrior
) -> DepthUncertainty:
    stack = (
        nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.BatchNorm1d(width))
        for _ in range(blocks)
    )
    return DepthUncertainty(nn.Linear(inputs, width), stack, nn.Linear(width, outputs), prior=prior)


def _descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], _LARGEST_GRADIENT)
    optimiser.step()


def _standardised(values: np.ndarray) -> Tensor:
    return torch.tensor((values - values.mean()) / values.std()).float()


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """PyTorch's own layers draw from its global generator."""
    with torch_settings(torch.device("cpu"), 1), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
