"""Makes a compiled op a good citizen of autograd and `torch.compile`.

Every op in `torch.ops.seamops` writes into outputs that its caller made, and returns nothing. So
none can carry a gradient, all must bump their outputs' versions, and none needs a fake kernel that
does anything. Gradients come from `torch.autograd.Function`s around them.
"""

from operator import itemgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from seamops import _inductor
from seamops._direct import direct_call
from seamops._library import ops

_registrations = torch.library.Library("seamops", "FRAGMENT")
_below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
_increment_versions = torch._C._increment_version


by_name: dict[str, "Operator"] = {}


class Operator:
    """Calls `torch.ops.seamops.<name>`, given all its arguments by position."""

    def __init__(self, name: str) -> None:
        by_name[name] = self
        self._name = name
        self._op = getattr(ops, name).default
        self._call_directly = direct_call(name)
        arguments = self._op._schema.arguments
        self._defaults = {argument.name: argument.default_value for argument in arguments}
        written = [i for i, argument in enumerate(arguments) if argument.is_write]
        self._outputs_of = itemgetter(*written, written[0])  # a tuple even for one output

        # The second key is all that is left of autograd under inference mode.
        for key in ("Autograd", "ADInplaceOrView"):
            _registrations.impl(name, self._call_raw, key)
        torch.library.register_fake(self._op, _trace, lib=_registrations)

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_compiling():
            self._op(*args)
        else:
            # What the dispatcher would call, without its 3 µs trip back into Python.
            self._run(args)

    def _call_raw(self, *args: Any) -> None:
        # The dispatcher drops trailing arguments that have their defaults.
        self._run((*args, *list(self._defaults.values())[len(args) :]))

    def _run(self, args: tuple[Any, ...]) -> None:
        differentiated = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        if differentiated or forward_ad._current_level >= 0:
            self._refuse_gradients(args)
        if not self._call_directly(args):
            with _below_autograd():
                self._op._op(*args)
        _increment_versions([tensor for tensor in self._outputs_of(args) if tensor is not None])

    def _refuse_gradients(self, args: tuple[Any, ...]) -> None:
        for name, value in zip(self._defaults, args, strict=True):
            if isinstance(value, torch.Tensor) and _needs_gradient(value):
                raise RuntimeError(
                    f"{self._name}: {name} requires a gradient, which this call cannot give; "
                    "expected torch.no_grad(), or detached tensors"
                )


def wants_gradient(*tensors: torch.Tensor | None) -> bool:
    """Whether a call has to go through its autograd function, which costs microseconds."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def _needs_gradient(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None


def _trace(*_args: Any) -> None:
    _inductor.prepare()
