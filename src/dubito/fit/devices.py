"""Where and how PyTorch runs during a fit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import joblib
import torch
from torch.backends import cudnn

from dubito.errors import InputError
from dubito.nn.inputs import default_device


def choose_device(name: str, *, for_images: bool) -> torch.device:
    """`auto` is CUDA for images where there is one. A table's networks are too small to gain."""
    if name == "auto":
        return torch.device("cuda" if for_images and torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device is {name!r}, but PyTorch finds {torch.cuda.device_count()} CUDA devices. "
            "Use 'auto' or 'cpu', or install a CUDA build of PyTorch."
        )
    return device


def usable_cores(n_jobs: int | None) -> int:
    """Within what affinity and a container allow and, for None, `OMP_NUM_THREADS` too."""
    cores: int = joblib.cpu_count()
    if n_jobs is None:
        return min(cores, torch.get_num_threads())
    return n_jobs if n_jobs > 0 else max(1, cores + 1 + n_jobs)


@contextmanager
def torch_settings(device: torch.device, n_jobs: int | None) -> Iterator[None]:
    """Set PyTorch up for a fit whatever the caller had set, and put it back afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_num_threads(usable_cores(n_jobs))  # its own count ignores a container's quota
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
