"""Depth Uncertainty Networks (Antorán, Allingham and Hernández-Lobato, 2020)."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import final

import torch
from torch import Tensor, nn

from dubito.config import DepthPrior, PruningRule

_PRIOR_RATIOS = {"uniform": 1.0, "decaying": 0.85}  # of one depth's probability to the last one's
_NEAR_MAX = 0.95


@final
class DepthPosterior(nn.Module):
    """A categorical distribution q over the depths 0 to `max_depth`, and its prior.

    The objectives take `log_likelihood` [depth, row], for all rows or a batch of the `n_rows`
    training rows. They are per row and to be maximised.
    """

    def __init__(self, max_depth: int, *, prior: DepthPrior = "uniform") -> None:
        super().__init__()
        if prior not in _PRIOR_RATIOS:
            raise ValueError(f"prior must be 'uniform' or 'decaying', but is {prior!r}.")
        log_prior = torch.arange(max_depth + 1) * math.log(_PRIOR_RATIOS[prior])
        self.log_prior = nn.Buffer(log_prior.log_softmax(0))
        # From a uniform start, many allowed blocks would starve the shallow exits of gradient.
        self.logits = nn.Parameter(log_prior)

    @property
    def probs(self) -> Tensor:
        """q(depth): [depth]."""
        return self.logits.softmax(0)

    def elbo(self, log_likelihood: Tensor, n_rows: int) -> Tensor:
        """E_q[log p(y | x, depth)] - KL(q || prior) / N. The expectation is exact."""
        log_q = self.logits.log_softmax(0)
        q = log_q.exp()
        return q @ log_likelihood.mean(1) - q @ (log_q - self.log_prior) / n_rows

    def marginal_likelihood(self, log_likelihood: Tensor, n_rows: int) -> Tensor:
        """log sum_d prior(d) p(data | d), over N. A batch gives an estimate that is biased up."""
        return self._log_joint(log_likelihood, n_rows).logsumexp(0) / n_rows

    @torch.no_grad()
    def set_exact(self, log_likelihood: Tensor) -> None:
        """Make q the exact posterior, given the log-likelihoods of all the training rows."""
        log_joint = self._log_joint(log_likelihood.double(), log_likelihood.shape[1])
        self.logits.copy_(log_joint.log_softmax(0))

    @torch.no_grad()
    def choose_depth(self, rule: PruningRule) -> int:
        """The `mode`, the rounded `mean`, or the first depth `near_max`: 95% of the mode's q."""
        q = self.probs
        match rule:
            case "mode":
                return int(q.argmax())
            case "mean":
                return round(float(q @ torch.arange(len(q)).to(q)))
            case "near_max":
                return int((q > _NEAR_MAX * q.max()).nonzero()[0])
        raise ValueError(f"rule must be 'mode', 'mean' or 'near_max', but is {rule!r}.")

    @torch.no_grad()
    def truncated(self, depth: int) -> "DepthPosterior":
        """A copy that ends at `depth`, which takes the mass of all deeper ones."""

        def gather_tail(log_mass: Tensor) -> Tensor:
            return torch.cat([log_mass[:depth], log_mass[depth:].logsumexp(0, keepdim=True)])

        shorter = DepthPosterior(depth).to(self.logits)
        shorter.logits.copy_(gather_tail(self.logits))
        shorter.log_prior.copy_(gather_tail(self.log_prior))
        return shorter

    def _log_joint(self, log_likelihood: Tensor, n_rows: int) -> Tensor:
        return self.log_prior + n_rows * log_likelihood.mean(1)


@final
class DepthUncertainty(nn.Module):
    """Runs a stack of blocks once and answers at every depth.

    Args:
        input_block: Gives the activations of depth 0.
        blocks: Block i turns the activations of depth i into those of depth i + 1.
        output_block: Turns any depth's activations into outputs.
        adapters: One module for each depth from 0, which brings its activations to the shape
            that the output block takes. They lie off the main path, and may share layers.
        skips: Add each block's output to its input. Turn it off for blocks that change the
            shape or have a skip of their own.
        prior: `uniform`, or `decaying` in proportion to 0.85 ** depth.

    Attributes:
        posterior: The distribution over depths, with the objectives.

    Examples:
        >>> blocks = [nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(3)]
        >>> network = DepthUncertainty(nn.Linear(1, 8), blocks, nn.Linear(8, 2))
        >>> network(torch.zeros(5, 1)).shape  # [depth, row, output]
        torch.Size([4, 5, 2])
    """

    def __init__(
        self,
        input_block: nn.Module,
        blocks: Iterable[nn.Module],
        output_block: nn.Module,
        *,
        adapters: Iterable[nn.Module] | None = None,
        skips: bool = True,
        prior: DepthPrior = "uniform",
    ) -> None:
        super().__init__()
        self.input_block = input_block
        self.blocks = nn.ModuleList(blocks)
        self.output_block = output_block
        depths = len(self.blocks) + 1
        self.adapters = nn.ModuleList([nn.Identity()] * depths if adapters is None else adapters)
        if len(self.adapters) != depths:
            raise ValueError(
                f"{depths - 1} blocks need {depths} adapters, one for each depth from 0, but "
                f"{len(self.adapters)} were given. Use nn.Identity() where the shape fits."
            )
        self.skips = skips
        self.posterior = DepthPosterior(depths - 1, prior=prior)

    def forward(self, x: Tensor) -> Tensor:
        """[row, ...] -> [depth, row, ...]"""
        return torch.stack([self.output_block(hidden) for hidden in list(self.exits(x))])

    def exits(self, x: Tensor, *context: object) -> Iterator[Tensor]:
        """What the output block reads at each depth. Every block is also given `context`."""
        hidden = self.input_block(x, *context)
        yield self.adapters[0](hidden)
        for depth, block in enumerate(self.blocks, start=1):
            hidden = self._next(hidden, block(hidden, *context))
            yield self.adapters[depth](hidden)

    def pruned(self, rule: PruningRule | int = "near_max") -> "DepthUncertainty":
        """A copy without the blocks past `posterior.choose_depth(rule)`, or past that depth."""
        depth = rule if isinstance(rule, int) else self.posterior.choose_depth(rule)
        shorter = copy.deepcopy(self)
        shorter.blocks = nn.ModuleList(list(shorter.blocks)[:depth])
        shorter.adapters = nn.ModuleList(list(shorter.adapters)[: depth + 1])
        shorter.posterior = self.posterior.truncated(depth)
        return shorter

    def _next(self, hidden: Tensor, update: Tensor) -> Tensor:
        if not self.skips:
            return update
        if update.shape != hidden.shape:
            raise ValueError(
                f"A block turned shape {tuple(hidden.shape)} into {tuple(update.shape)}, so it "
                "cannot be skipped. Pass skips=False and let each block carry its own skip."
            )
        return hidden + update
