"""The dtypes that the operators compute on."""

import torch

ACTIVATION_TYPES = (torch.float32, torch.float16, torch.bfloat16)
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
