"""The dtypes that the ops take."""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8S = (torch.float8_e4m3fn, torch.float8_e5m2)
