"""Work that goes step by step, and can be saved between any two steps."""

from abc import ABC, abstractmethod
from collections import defaultdict
from typing import final

import torch
from torch import Tensor, nn


class DivergedError(ArithmeticError):
    """The loss left the finite numbers, or training made the network worse than it began."""


class Stage(nn.Module, ABC):
    """All that changes from step to step is in the module, its optimisers or its generator."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator
        self.optimisers: list[torch.optim.Optimizer] = []

    @abstractmethod
    def step(self, index: int, done: float) -> None:
        """Take step `index`, from 0. `done` rises to exactly 1 at the last step of the plan."""

    @property
    def finished(self) -> bool:
        """Whether more steps would be wasted."""
        return False

    def conclude(self) -> None:
        """Called after the last step. Raises `DivergedError` if the result is of no use."""

    def set_pace(self, pace: float) -> None:
        """Set each learning rate to this share of the one that its optimiser began with."""
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = pace * group.setdefault("peak_lr", group["lr"])

    def optimised_names(self) -> list[list[list[str]]]:
        """[optimiser][group] the names of the parameters."""
        names = {parameter: name for name, parameter in self.named_parameters()}
        return [
            [[names[parameter] for parameter in group["params"]] for group in o.param_groups]
            for o in self.optimisers
        ]

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the whole state."""
        state = {f"module/{name}": tensor for name, tensor in self.state_dict().items()}
        state["generator"] = self.generator.get_state()
        for name, parameter in self.named_parameters():
            for optimiser in self.optimisers:
                moments = optimiser.state.get(parameter, {})
                state |= {f"moments/{name}/{kind}": value for kind, value in moments.items()}
        return {name: tensor.detach().cpu().clone().contiguous() for name, tensor in state.items()}

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        """Carry on exactly where `snapshot` was taken."""
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in snapshot.items():
            part, _, name = key.rpartition("/")
            parts[part][name] = tensor.clone()
        self.load_state_dict(parts["module"])
        self.generator.set_state(snapshot["generator"])
        for optimiser, groups in zip(self.optimisers, self.optimised_names(), strict=True):
            saved = (parts[f"moments/{name}"] for group in groups for name in group)
            state = {index: moments for index, moments in enumerate(saved) if moments}
            optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def descend(loss: Tensor, *optimisers: torch.optim.Optimizer) -> None:
    """One step down `loss`."""
    if not loss.isfinite():
        raise DivergedError
    for optimiser in optimisers:
        optimiser.zero_grad()
    loss.backward()
    for optimiser in optimisers:
        optimiser.step()


@final
class Batches(nn.Module):
    """Row numbers in batches of one size, shuffled anew for each pass."""

    order: Tensor
    cursor: Tensor

    def __init__(self, n_rows: int, size: int) -> None:
        super().__init__()
        self.size = min(size, n_rows)
        self.register_buffer("order", torch.arange(n_rows))
        self.register_buffer("cursor", torch.tensor(n_rows))

    def draw(self, generator: torch.Generator) -> Tensor:
        start = int(self.cursor)
        if start + self.size > len(self.order):
            self.order, start = torch.randperm(len(self.order), generator=generator), 0
        self.cursor.fill_(start + self.size)
        return self.order[start : start + self.size]
