"""Mixed precision, where the hardware computes in bfloat16. Emulating it would be slower."""

from functools import cache

import torch


def mixed_precision(device: torch.device, *, training: bool) -> torch.autocast:
    """Convolutions inside it train in bfloat16. Weights, losses and evaluation keep float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=training and has_bfloat16(device))


@cache
def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not hasattr(torch.cpu, "get_capabilities"):  # an older PyTorch
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
