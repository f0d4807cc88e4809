"""Where and how PyTorch runs during a fit."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.backends import cudnn

from dubito.data.encoded import Encoded, EncodedTable
from dubito.errors import InputError
from dubito.nn.inputs import default_device

_SMALL_CELLS = 30_000


def choose_device(name: str, *, for_images: bool) -> torch.device:
    """`auto` is CUDA for images where there is one. A table's networks are too small to gain."""
    if name == "auto":
        return torch.device("cuda" if for_images and torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and not for_images:
        raise InputError(f"device is {name!r}, but tables train on the CPU. Leave it at 'auto'.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is {name!r}, but PyTorch finds {torch.cuda.device_count()} CUDA devices. "
            "Use 'auto' or 'cpu', or install a CUDA build of PyTorch."
        )
    return device


def choose_threads(n_jobs: int | None, inputs: Encoded) -> int | None:
    """One for a small table, where more gain a fifth on a quiet machine and crawl on a busy one."""
    is_small = isinstance(inputs, EncodedTable) and len(inputs) * inputs.columns < _SMALL_CELLS
    return 1 if n_jobs is None and is_small else n_jobs


@contextmanager
def torch_settings(device: torch.device, n_jobs: int | None) -> Iterator[None]:
    """Set PyTorch up for a fit whatever the caller had set, and put it back afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        if n_jobs is not None:
            cores = os.cpu_count() or 1
            torch.set_num_threads(n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs))
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":  # else cuDNN may sum in any order, and a seed would not repeat
            for flag, value in (("deterministic", True), ("benchmark", False)):
                stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
                setattr(cudnn, flag, value)
        if device != default_device():  # the context slows every call a little
            stack.enter_context(device)
        yield
