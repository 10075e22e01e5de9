"""The build, tracing, and faults from GPU kernels."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import torch

from seamops._library import ops

Device = torch.device | str | int | None


def info() -> dict[str, Any]:
    """The version, the back ends, the CPU instruction set in use, and the GPUs."""
    report: dict[str, Any] = json.loads(ops._info())
    report["cpu"]["threads"] = torch.get_num_threads()
    report["torch"] = str(torch.__version__)
    return report


@contextlib.contextmanager
def trace(path: str | os.PathLike[str], *, data_bytes: int | None = None) -> Iterator[None]:
    """Appends a line of JSON to `path` for each call, from every thread. See docs/tracing.md.

    Args:
        path: `%p` stands for the process id, and `%r` for the rank.
        data_bytes: saves the tensors too, up to so many bytes, which makes each call wait for its
            stream. By default `SEAMOPS_TRACE_DATA` decides.
    """
    ops._trace_start(os.fspath(path), data_bytes)
    try:
        yield
    finally:
        ops._trace_stop()


def check_faults(device: Device = None) -> None:
    """Raises, and clears, a fault that a GPU kernel has already recorded. Does not wait.

    Looks at every GPU unless `device` names one. Does nothing during graph capture.
    """
    indices = _gpus(device)
    if indices and not torch.cuda.is_current_stream_capturing():
        for index in indices:
            ops._check_faults(index)


def synchronize(device: Device = None) -> None:
    """Waits for the GPUs that seamops has used, or for `device`, and raises any fault."""
    for index in _gpus(device):
        torch.cuda.synchronize(index)
    check_faults(device)


@contextlib.contextmanager
def deferred_faults() -> Iterator[None]:
    """Inside it, a call does not raise an earlier call's fault, which stays recorded for later.

    It is for steps that must not stop halfway, such as collectives that other ranks wait in.
    """
    previous = ops._defer_faults(True)
    try:
        yield
    finally:
        ops._defer_faults(previous)


def _gpus(device: Device) -> list[int]:
    if device is None:
        return list(ops._gpus_in_use())
    if isinstance(device, int):
        return [device]
    named = torch.device(device)
    if named.type != "cuda":
        return []
    return [torch.cuda.current_device() if named.index is None else named.index]
