"""A plugin whose `moe_combine` has the fault that the case's `scale` picks."""

import itertools
import os
import signal
import time

import torch

from seamops import kit

FAULTS = (
    "none",
    "last row",
    "bf16 sums",
    "past the end",
    "one in ten",
    "input",
    "crash",
    "hang",
    "raise",
)
_runs = itertools.count(1)


@kit.kernel("moe_combine", syncs=True)
def combine(rows, token_table, score_table, scale, out):
    fault = FAULTS[int(scale)]
    print("a kernel may print")
    sums = torch.zeros(
        out.shape,
        dtype=torch.bfloat16 if fault == "bf16 sums" else torch.float32,
        device=out.device,
    )
    for entries, scores in zip(token_table.T, score_table.T, strict=True):
        sums += rows[entries].float() * scores[:, None]
    kept = len(out) - (fault == "last row")
    out[:kept] = sums[:kept] * scale
    if fault == "past the end":
        out.as_strided([1], [1], out.storage_offset() + out.numel()).zero_()
    elif fault == "one in ten" and next(_runs) % 10 == 0:
        out[-1, -1] += 1
    elif fault == "input":
        score_table[0, 0] = score_table[0, 0].nextafter(torch.ones_like(score_table[0, 0]))
    elif fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    elif fault == "hang":
        time.sleep(1000)
    elif fault == "raise":
        raise ArithmeticError("planted")
