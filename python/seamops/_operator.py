"""An op in `torch.ops.seamops` that writes into its arguments, as its C function does.

It returns nothing, so it can carry no gradient, and it bumps its outputs' versions.
`_functional.py` builds on it the op that makes and returns its results.
"""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import SAC_IGNORED_OPS

from seamops import _inductor, _pinned
from seamops._direct import direct_call
from seamops._hooks import any_requires_grad, below_autograd, dual_level, increment_versions
from seamops._library import ops, registrations
from seamops._views import ViewWriter

by_name: dict[str, "Operator"] = {}


class Operator:
    """Calls `torch.ops.seamops.<name>`, given all its arguments by position.

    Args:
        on_host: the tensors that may be in pinned host memory in a call on a GPU.
    """

    def __init__(self, name: str, *, on_host: Collection[str] = ()) -> None:
        by_name[name] = self
        self.name = name
        self.op = getattr(ops, name).default
        fields = self.op._schema.arguments
        self.field_names = [field.name for field in fields]
        self.outputs = [i for i, field in enumerate(fields) if field.is_write]
        self.defaults = [field.default_value for field in fields]
        self._numbers = [i for i, field in enumerate(fields) if str(field.type) == "float"]
        self._on_host = on_host
        self._call_directly = direct_call(name)

        # The second key is all that is left of autograd under inference mode.
        for key in ("Autograd", "ADInplaceOrView") if below_autograd else ():
            registrations.impl(name, self._run_with_defaults, key)
        torch.library.register_fake(self.op, self.trace, lib=registrations)
        # Selective checkpointing would skip the write, and leave a fresh output uninitialised.
        SAC_IGNORED_OPS.add(self.op)
        self._view_writer = ViewWriter(self.op, self._run, self.trace)

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_compiling():
            self.expect_constant_numbers(args)
            self.op(*args)
        else:
            # What the dispatcher would call, without its 3 µs trip back into Python.
            self._run(args)

    def dispatch(self, args: Sequence[Any]) -> None:
        """Calls through PyTorch's dispatcher, for whatever the direct call declines."""
        self._view_writer.prepare()
        # PyTorch resolves these lazy views only for ops that return their outputs.
        for i in self.outputs:
            if _is_lazy(args[i]):
                raise RuntimeError(
                    f"{self.name}: {self.field_names[i]} is a negated or conjugated view, "
                    "expected a tensor whose memory holds its values"
                )
        args = [arg.resolve_neg().resolve_conj() if _is_lazy(arg) else arg for arg in args]
        with (below_autograd or contextlib.nullcontext)():
            self.op(*args)
        if self._on_host:
            _pinned.keep_while_in_use(args)

    def trace(self, *args: Any) -> None:
        """The fake and meta kernel. One meta tensor brings a call here, and no kernel then runs."""
        _inductor.prepare()
        self._view_writer.prepare()
        devices = {
            name: arg.device
            for name, arg in zip(self.field_names, args, strict=False)
            if isinstance(arg, Tensor)
        }
        first = min(devices, key=lambda name: name in self._on_host, default="")
        for name, device in devices.items():
            is_pinned = name in self._on_host and (device.type, devices[first].type) == _HOST_TO_GPU
            if device != devices[first] and not is_pinned:
                raise RuntimeError(
                    f"{self.name}: {name} is on {device}, expected {devices[first]} like {first}"
                )

    def expect_constant_numbers(self, args: Sequence[Any]) -> None:
        """Raises if a float argument is a tensor that requires a gradient.

        The dispatcher would turn it into a number, and drop the gradient, before a kernel saw it.
        """
        for i in self._numbers:
            if isinstance(args[i], Tensor) and args[i].requires_grad and torch.is_grad_enabled():
                refuse_gradient(self.name, self.field_names[i])

    def _run_with_defaults(self, *args: Any) -> None:
        # The dispatcher drops trailing arguments that have their defaults.
        self._run((*args, *self.defaults[len(args) :]))

    def _run(self, args: tuple[Any, ...]) -> None:
        if (torch.is_grad_enabled() and any_requires_grad(*args)) or dual_level._current_level >= 0:
            for name, value in zip(self.field_names, args, strict=True):
                if needs_gradient(value):
                    refuse_gradient(self.name, name)
        if not self._call_directly(args):
            self.dispatch(args)
            increment_versions([args[i] for i in self.outputs if args[i] is not None])


_HOST_TO_GPU = ("cpu", "cuda")


def needs_gradient(value: Any) -> bool:
    """In reverse or forward mode."""
    if not isinstance(value, Tensor):
        return False
    return (value.requires_grad and torch.is_grad_enabled()) or has_tangent(value)


def has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def refuse_gradient(operator: str, argument: str) -> NoReturn:
    raise RuntimeError(
        f"{operator}: {argument} requires a gradient, which this call cannot give; "
        "expected torch.no_grad(), or detached tensors"
    )


def _is_lazy(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_neg() or value.is_conj())
