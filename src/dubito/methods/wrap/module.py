"""The two places where `wrap` meets PyTorch: the export of a module, and `to_torch`."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partialmethod
from typing import Any, cast, final

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubito.config import FitOptions
from dubito.data.encoded import EncodedTensors, chunks
from dubito.data.targets import Labels
from dubito.data.tensors import EXAMPLE_ROWS, input_names
from dubito.data.training import TrainingSet
from dubito.errors import InputError, warn
from dubito.fit.intake import Tensors
from dubito.fit.workers import torch_settings
from dubito.methods.wrap.anatomy import SQUASHES
from dubito.methods.wrap.posterior import Tail, ValueHead
from dubito.methods.wrap.trunk import Trunk, example_of, network_inputs
from dubito.nn.adapter import HOW_TO_TRACE, Adapter, agree, refusing
from dubito.nn.freezing import exported
from dubito.nn.inputs import StoredRows, tensors_of
from dubito.predictive.classification import Classification
from dubito.runtime.model import Model

_DENSE = ("linear", "matmul")


def exported_trunk(data: TrainingSet, options: FitOptions) -> tuple[Trunk, TrainingSet]:
    """The module as a graph that agrees with it. If it must, that gives up the free axes."""
    schema, inputs, bad = data.schema, data.inputs, data.unfamiliar
    with torch_settings(torch.device("cpu"), options.n_jobs), torch.no_grad():
        try:
            return _exported(data, options), data
        except InputError:
            if not (isinstance(inputs, EncodedTensors) and inputs.is_free) or inputs.is_ragged:
                raise
        assert isinstance(schema, Tensors)
        schema = schema.with_parts([replace(part, axes=()) for part in schema.parts])
        bad = schema.encode(bad) if isinstance(bad, EncodedTensors) else None
        data = replace(data, schema=schema, inputs=schema.encode(inputs), unfamiliar=bad)
        trunk = _exported(data, options)
    warn("PyTorch cannot export this network for any length, so the model takes only that of X.")
    return trunk, data


def _exported(data: TrainingSet, options: FitOptions) -> Trunk:
    names, has_classes = input_names(data.schema), isinstance(data.target, Labels)
    module = Adapter.of(options.network, names, has_classes=has_classes)
    example = example_of(data.inputs)
    inputs, axes = [*map(torch.tensor, network_inputs(example))], getattr(example, "axes", ())
    cases = [
        (example, module.checked(inputs)),
        (example.take(slice(1)), module(*(x[:1] for x in inputs))),
    ]
    for other in module.at_other_lengths(inputs, axes):
        cases.append((example.with_arrays(*(x.numpy() for x in other)), module(*other)))
    if isinstance(data.inputs, EncodedTensors) and data.inputs.is_ragged:
        for row in chunks(data.inputs.extremes()):  # an export keeps one side of a test of length
            with suppress(Exception):  # the pass over the rows will say what is wrong
                if (outputs := module(*tensors_of(row))).isfinite().all():
                    cases.append((row, outputs))
    with refusing(module.network, "cannot be exported to ONNX", HOW_TO_TRACE):
        ports = dict(zip(names or ["inputs"], inputs, strict=True))
        model = exported(module, ports, ["the answer"], axes)
        trunk = Trunk(model, example, names, has_classes=has_classes, padding=module.padding)
        for rows, expected in cases:
            found = torch.tensor(trunk(rows).outputs)
            if stripped := trunk.anatomy.stripped:
                found = found.sigmoid() if stripped == "sigmoid" else getattr(found, stripped)(1)
            if not agree(found, expected):
                raise ValueError("its export gives other answers than it does")
    return trunk


@final
class WrappedModule(nn.Module):
    """What `to_torch` returns after `wrap`: a copy of the network, with all that was put behind it.

    It gives calibrated log-probabilities [row, class], or means [row], and is differentiable. It
    takes the network's tensors, in order. For anything else, call `module(*module.encode(X))`.
    """

    def __init__(self, model: Model, tail: Tail, network: nn.Module) -> None:
        super().__init__()
        self.schema, self.task, self.tail = model.schema, model.task, tail
        names, has_classes = input_names(model.schema), isinstance(model.task, Classification)
        self.network = copy.deepcopy(Adapter.of(network, names, has_classes=has_classes))
        self.eval().requires_grad_(False)
        rows = model.schema.probe(np.random.default_rng(0))[1].take(slice(-EXAMPLE_ROWS, None))
        self.batch_of = StoredRows(rows).batch_of
        # The graph has no names that lead back to the module, so its last layer is found by value.
        inputs, (components, features) = tensors_of(rows), model.network.run(rows)
        last = torch.tensor(features[:, -model.network.feature_groups[-1] :])
        read = self._recorded(inputs)[1]["dense"]
        found = (
            i
            for i, x in enumerate(read, -len(read))
            if x.numel() == last.numel() and agree(x, last)
        )
        self.place = max(found, default=None) if tail.moments is None else None
        likeness = torch.exp if has_classes else torch.clone
        if (self.place is None and tail.moments is None) or not agree(
            likeness(self.components(*inputs)), likeness(torch.tensor(components.outputs))
        ):
            raise InputError(
                "The module no longer gives the answers of the model, perhaps since it has been "
                "trained on. Call to_torch straight after wrap."
            )

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs, task, head = self.components(*inputs), self.task, self.tail.head
        if isinstance(head, ValueHead):
            return head.transform.center + head.transform.scale * outputs[..., 0].mean(0)
        assert isinstance(task, Classification)
        shifts = 0 if task.shifts is None else outputs.new_tensor(task.shifts)
        logits = outputs / task.temperature + shifts
        return logits.log_softmax(-1).logsumexp(0) - float(np.log(len(logits)))

    def components(self, *inputs: Tensor) -> Tensor:
        """[component, row, output] the raw outputs of each draw."""
        outputs, read = self._recorded(inputs)
        outputs = read[self.tail.stripped][-1] if self.tail.stripped else outputs
        outputs = outputs.reshape(len(inputs[0]), -1)
        if self.place is None:
            parts = zip(inputs, getattr(self.schema, "parts", ()), strict=False)
            tables = (x for x, part in parts if x.is_floating_point() and not any(part.axes))
            last = torch.cat([outputs, *(x for x in tables if x.ndim == 2)], dim=1)
        else:
            last = read["dense"][self.place].reshape(len(outputs), -1)
        arrays: Any = _AsArray(outputs), _AsArray(last)
        return cast(_AsArray, self.tail(*arrays)[0]).tensor

    def encode(self, X: Any) -> tuple[Tensor, ...]:
        """The tensors that `forward` takes, from whatever the model's `predict` takes."""
        return tensors_of(self.schema.read(X)[0])

    def _recorded(self, inputs: Sequence[Tensor]) -> tuple[Tensor, dict[str, list[Tensor]]]:
        with _Recorder() as recorder:
            return self.network(*self.batch_of(*inputs)), recorder.read


class _Recorder(TorchFunctionMode):
    """Keeps what the dense layers, softmaxes and sigmoids read."""

    def __init__(self) -> None:
        super().__init__()
        self.read = defaultdict[str, list[Tensor]](list)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if args and (name := func.__name__.strip("_")) in (*_DENSE, *SQUASHES.values()):
            self.read["dense" if name in _DENSE else name].append(args[0])
        return func(*args, **(kwargs or {}))


class _AsArray(NDArrayOperatorsMixin):
    """A tensor on which the tail's NumPy runs as PyTorch's functions of the same names."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tensor.shape, tensor.ndim

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any) -> Any:
        return self.__array_function__(ufunc, (), operands, {})

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        tensors = (
            x.tensor
            if isinstance(x, _AsArray)
            else torch.tensor(np.array(x)).to(self.tensor.device)
            for x in operands
        )
        return _AsArray(getattr(torch, function.__name__)(*tensors, **options))

    def __getitem__(self, index: Any) -> Any:
        return _AsArray(self.tensor[index])

    def astype(self, dtype: type) -> Any:
        return _AsArray(self.tensor.to(getattr(torch, dtype.__name__)))

    def _reduced(self, function: Callable[..., Tensor], axis: int, keepdims: bool = False) -> Any:
        return _AsArray(function(self.tensor, axis, keepdims))

    sum = partialmethod(_reduced, torch.sum)
    mean = partialmethod(_reduced, torch.mean)
    max = partialmethod(_reduced, torch.amax)
