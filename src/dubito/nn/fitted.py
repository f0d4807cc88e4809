"""A fitted model's network and its calibration, as one ordinary module."""

import pickle
from typing import Any, final

import torch
from torch import Tensor, nn

from dubito.nn.network import Frozen
from dubito.predictive.classification import Classification
from dubito.runtime.model import Model


@final
class FittedModule(nn.Module):
    """What `to_torch` returns: a deterministic and differentiable module in evaluation mode.

    It gives a classifier's calibrated log-probabilities [row, class], which serve wherever logits
    do, or a regressor's mean [row]. It takes the tensor that your own network took. For a table or
    for images that dubito read, call it as `module(*module.encode(X))`.

    It is the network alone: far from a table's training rows, the model's own answers also fall
    back on the target's distribution, and a regressor's are kept within their bounds.
    """

    weights: Tensor  # [component]
    shifts: Tensor | None  # [class]

    def __init__(self, model: Model, module: bytes) -> None:
        super().__init__()
        self.frozen: Frozen = pickle.loads(module)  # from this process's fit, never from a file
        self.schema, self.domain, task = model.schema, model.network.domain, model.task
        self.temperature = task.temperature if isinstance(task, Classification) else None
        self.widening: float = getattr(task, "widening", 1.0)
        shifts = task.shifts if isinstance(task, Classification) else None
        self.register_buffer("shifts", None if shifts is None else torch.tensor(shifts).float())
        self.register_buffer("weights", torch.tensor(model.network.component_weights).float())
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs = self.components(*inputs)
        if self.temperature is None:
            likelihood: Any = self.frozen.network.likelihood
            means: Tensor = likelihood.mean(outputs, self.widening)
            return self.weights @ means
        logits = outputs / self.temperature + (0 if self.shifts is None else self.shifts)
        return (logits.log_softmax(-1) + self.weights.log()[:, None, None]).logsumexp(0)

    def components(self, *inputs: Tensor) -> Tensor:
        """[component, row, output] the raw outputs of each member, depth and draw."""
        return self.frozen.parts(*inputs)[0]

    def encode(self, X: Any) -> tuple[Tensor, ...]:
        """The tensors that `forward` takes, from whatever the model's `predict` takes."""
        feeds = self.domain.held(self.schema.read(X)[0]).feeds()
        return tuple(torch.tensor(part, device=self.weights.device) for part in feeds.values())
