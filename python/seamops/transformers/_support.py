"""The tensors that this build's operators take."""

import torch

import seamops

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_DEVICES = ("cpu", "cuda") if seamops.info()["gpu"] else ("cpu",)


def runs(hidden_states: torch.Tensor) -> bool:
    return hidden_states.dtype in DTYPES and hidden_states.device.type in _DEVICES
