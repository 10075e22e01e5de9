"""`torch.ops.seamops.<name>_functional`, which makes and returns an operator's results.

A write into an argument is invisible to much of what traces PyTorch, so compilers and dispatch
modes are given this op instead. A plain eager call runs the same Python with no dispatcher.
"""

import importlib
from collections.abc import Callable, Collection, Sequence
from numbers import Integral
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from seamops._direct import direct_call
from seamops._hooks import (
    any_requires_grad,
    below_autograd,
    dual_level,
    in_dispatch_mode,
    is_batched,
)
from seamops._huge_pages import advised
from seamops._library import declared_arguments, ops, registrations
from seamops._operator import Operator, has_tangent, refuse_gradient

Results = tuple[Tensor | None, ...]
# As `torch.library.register_autograd` takes them.
Save = Callable[[Any, Sequence[Any], Any], None]
Differentiate = Callable[..., tuple[Tensor | None, ...]]


class Functional:
    """Takes the operator's inputs and then any `extra` ones. Its outputs must follow each other.

    Fields after the outputs came in later releases, and so keep their defaults here too.

    Args:
        allocate: given the same arguments, makes the outputs. It is the fake kernel too. Where the
            arguments do not fit together it may give any shape: the library will say why.
        extra: arguments that only `allocate` needs, as a schema declares them.
        optional: the outputs that may be `None`.
        on_host: as for `Operator`.
    """

    def __init__(
        self,
        name: str,
        allocate: Callable[..., Results],
        *,
        extra: Sequence[str] = (),
        optional: Collection[str] = (),
        on_host: Collection[str] = (),
    ) -> None:
        self.into = Operator(name, on_host=on_host)
        """Writes into outputs that the caller gives."""
        self._allocate = allocate
        self._fill_directly = direct_call(name, bump_versions=False)
        self._input_count = self.into.outputs[0]
        self._is_single = len(self.into.outputs) == 1

        declared, end = declared_arguments(self.into.op), self.into.outputs[-1] + 1
        inputs = [*declared[: self._input_count], *declared[end:], *extra]
        self._later = slice(self._input_count, len(inputs) - len(extra))
        defaults = self.into.defaults[end:]
        results = [
            "Tensor?" if output in optional else "Tensor"
            for output in self.into.field_names[self._input_count : end]
        ]
        self._names = [declaration.split()[-1] for declaration in inputs]
        self._keep_constant(range(len(inputs)))
        self._function: Any = None

        def whole(args: tuple[Any, ...]) -> tuple[Any, ...]:
            """The dispatcher drops trailing arguments that have their defaults."""
            return (*args, *defaults[len(args) - self._input_count :])

        name += "_functional"
        inputs[self._later] = map("{}={!r}".format, inputs[self._later], defaults)
        schema = f"{name}({', '.join(inputs)}) -> ({', '.join(results)})"
        registrations.define(schema, tags=torch.Tag.pt2_compliant_tag)
        self.op = getattr(ops, name).default
        registrations.impl(
            name, lambda *args: self._compute(whole(args)), "CompositeExplicitAutograd"
        )
        torch.library.register_fake(self.op, self._trace, lib=registrations)
        if below_autograd:
            registrations.impl(name, lambda *args: self._run(whole(args)), "Autograd")

    def register_gradient(
        self, inputs: Collection[str], save: Save, backward: Differentiate
    ) -> None:
        """A call refuses to differentiate anything but these `inputs`, or a quantised result.

        `backward` may leave out the gradients of the last arguments.
        """
        dtype_at = "quantization_dtype" in self._names and self._names.index("quantization_dtype")

        def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            if dtype_at and inputs[dtype_at] is not None:
                refuse_gradient(self.into.name, self._names[ctx.needs_input_grad.index(True)])
            save(ctx, inputs, output)

        def forward(ctx: Any, *args: Any) -> Any:
            results = self._forward(args)
            setup_context(ctx, args, results)
            return results

        def all_gradients(ctx: Any, *grads: Any) -> Results:
            gradients = backward(ctx, *grads)
            return gradients + (None,) * (len(self._names) - len(gradients))

        self._keep_constant([i for i, name in enumerate(self._names) if name not in inputs])
        methods = {"forward": staticmethod(forward), "backward": staticmethod(all_gradients)}
        self._function = type(self.into.name, (torch.autograd.Function,), methods)
        if not below_autograd:
            torch.library.register_autograd(
                self.op, all_gradients, setup_context=setup_context, lib=registrations
            )

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            self.into.expect_constant_numbers(args)
            return self.op(*args)
        return self._run(args)

    def refuse_other_gradients(self, args: tuple[Any, ...]) -> None:
        """Raises if an argument that `register_gradient` did not name requires a gradient."""
        if any_requires_grad(*self._constants_of(args)):
            culprit = next(i for i in self._constants if any_requires_grad(args[i]))
            refuse_gradient(self.into.name, self._names[culprit])

    def _keep_constant(self, places: Sequence[int]) -> None:
        self._constants = places
        self._constants_of = itemgetter(*places, places[0])  # a tuple even for one

    def _run(self, args: tuple[Any, ...]) -> Any:
        if dual_level._current_level >= 0:
            for name, value in zip(self._names, args, strict=True):
                if has_tangent(value):
                    refuse_gradient(self.into.name, name)
        if torch.is_grad_enabled() and any_requires_grad(*args):
            self.refuse_other_gradients(args)
            return self._function.apply(*args)
        return self._forward(args) if in_dispatch_mode() else self._compute(args)

    def _forward(self, args: tuple[Any, ...]) -> Any:
        if not in_dispatch_mode():
            return self._compute(args)
        with (below_autograd or torch.no_grad)():
            return self.op(*args)

    def _compute(self, args: tuple[Any, ...]) -> Any:
        try:
            results = self._allocate(*args)
        except (AttributeError, TypeError):
            self._refuse_wrong_types(args)
            raise
        fields = args[: self._input_count] + results + args[self._later]
        if not self._fill_directly(fields):
            self.into.dispatch(fields)
        return results[0] if self._is_single else results

    def _refuse_wrong_types(self, args: tuple[Any, ...]) -> None:
        """Names an argument of the wrong type, which broke the allocation of the results before
        the dispatcher could refuse it."""
        for field, arg in zip(self.op._schema.arguments, args, strict=True):
            for name, types in (("Tensor", Tensor), ("int", Integral)):
                is_given = str(field.type) == name or (
                    str(field.type) == f"Optional[{name}]" and arg is not None
                )
                if is_given and not isinstance(arg, types):
                    problem = f"{field.name} has type {type(arg).__name__}, expected {name}"
                    raise RuntimeError(f"{self.into.name}: {problem}") from None

    def _trace(self, *args: Any) -> Any:
        self.into.trace(*args[: self._input_count])
        results = self._allocate(*args)
        return results[0] if self._is_single else results


class Backward(Functional):
    """A backward operator. `_second_order.py` stands in where its result needs a gradient, or
    where autograd gives it a batch of gradients, as for a Jacobian."""

    def __call__(self, *args: Any) -> Any:
        grad = args[1] if args[0] is None else args[0]
        if (torch.is_grad_enabled() and any_requires_grad(*args)) or is_batched(grad):
            return getattr(importlib.import_module("seamops._second_order"), self.into.name)(*args)
        return super().__call__(*args)


def known(condition: Any) -> bool:
    """Whether a condition is true without guarding on a traced size.

    A symbolic condition gives False, and is left for the real call to check.
    """
    return isinstance(condition, bool) and condition


def new_like(tensor: Any, wanted: bool = True, dtype: torch.dtype | None = None) -> Any:
    """A contiguous result with the shape of `tensor`, if one is `wanted`."""
    if not wanted:
        return None
    return advised(torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format))


def contiguous_rows(grad: Tensor | None) -> Tensor | None:
    """Copies a gradient whose last axis is strided, as that of a `sum()` is, with strides of 0.

    Contiguous rows take a faster kernel, which soon pays for the copy.
    """
    return grad if grad is None or grad.stride(-1) == 1 else grad.contiguous()
