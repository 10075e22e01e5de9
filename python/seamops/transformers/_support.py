"""The tensors that this build's operators take."""

import torch

import seamops
from seamops._dtypes import ACTIVATION_TYPES

_DEVICES = ("cpu", "cuda") if seamops.info()["gpu"] else ("cpu",)


def runs(hidden_states: torch.Tensor) -> bool:
    return hidden_states.dtype in ACTIVATION_TYPES and hidden_states.device.type in _DEVICES
