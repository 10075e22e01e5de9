"""Compiled writes into views.

PyTorch hands a compiled op the tensors that its outputs are views of, and rebuilds the views from
offsets into their storage. That is wrong when such a base has an offset of its own, or a different
one at the next call, as a layer of a pool of caches does. So while a graph is functionalised, a
call that writes into a view becomes a call of `_<name>_into_views`, which is given the bases and
rebuilds the views itself, from offsets relative to them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from seamops._library import declared_arguments, ops, registrations

_BASES = "_seamops_bases"  # on a trace's mode: the base of each storage that has a dtype view


class ViewWriter:
    """`run(args)` and `trace(*args)` are the real and the fake kernel of `op`."""

    def __init__(
        self, op: Any, run: Callable[[tuple[Any, ...]], None], trace: Callable[..., None]
    ) -> None:
        self._op = op
        self._fields = op._schema.arguments
        self._is_prepared = False
        # An output becomes its base's number, its offset in bytes, sizes and strides, and a dtype.
        declarations = [
            f"SymInt[]? {field.name}, ScalarType? {field.name}_type" if field.is_write else declared
            for field, declared in zip(self._fields, declared_arguments(op), strict=True)
        ]
        name = f"_{op.name().partition('::')[2]}_into_views"
        registrations.define(f"{name}(Tensor(a!)[] bases, {', '.join(declarations)}) -> ()")
        self._into_views = getattr(ops, name).default
        registrations.impl(
            name, lambda *args: run(self._rebuilt(*args)), "CompositeExplicitAutograd"
        )
        # The op itself has been traced by then.
        torch.library.register_fake(self._into_views, lambda *_: None, lib=registrations)
        self._trace = trace

    def prepare(self) -> None:
        """Called before anything can functionalise the op, so that eager programs need not."""
        if not self._is_prepared:
            from torch._subclasses.functional_tensor import FunctionalTensorMode

            self._is_prepared = True
            _follow_dtype_views(FunctionalTensorMode)
            torch.library.register_torch_dispatch(
                self._op, FunctionalTensorMode, self._functionalise, lib=registrations
            )

    def _functionalise(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        fields = self._fields
        args = (*args, *(field.default_value for field in fields[len(args) :]))
        outputs = [arg for field, arg in zip(fields, args, strict=True) if field.is_write]
        base_of = functools.partial(_base_of, mode)
        # An exported program names only public ops. Export writes into copies, which is right.
        if torch.compiler.is_exporting() or all(base_of(out) is out for out in outputs):
            return mode.__torch_dispatch__(op, types, args, kwargs)

        self._trace(*args)
        bases = {id(base): base for base in map(base_of, outputs) if base is not None}
        described: list[Any] = []
        for field, arg in zip(fields, args, strict=True):
            if not field.is_write:
                described.append(arg)
            elif arg is None:
                described += None, None
            else:
                base = base_of(arg)
                offset = _byte_offset(arg) - _byte_offset(base)
                view = [list(bases).index(id(base)), offset, *arg.shape, *arg.stride()]
                described += view, arg.dtype
        return mode.__torch_dispatch__(self._into_views, types, ([*bases.values()], *described), {})

    def _rebuilt(self, bases: Sequence[Tensor], *described: Any) -> tuple[Any, ...]:
        given = iter(described)
        return tuple(
            _view_of(bases, next(given), next(given)) if field.is_write else next(given)
            for field in self._fields
        )


@functools.cache
def _follow_dtype_views(mode_class: type) -> None:
    """A view in another dtype has no `_base`, so each trace keeps a note of those that it makes.

    Such a view would otherwise be written through a copy, which Inductor 2.11 puts back wrongly.
    """

    def note(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (storage := _storage_of(args[0])) is not None:
            base = _base_of(mode, args[0])
            vars(mode).setdefault(_BASES, {})[storage] = base
        return mode.__torch_dispatch__(op, types, args, kwargs)

    torch.library.register_torch_dispatch(torch.ops.aten.view.dtype, mode_class, note)


def _storage_of(traced: Any) -> Any:
    return traced.elem.untyped_storage() if hasattr(traced, "from_functional") else None


def _base_of(mode: Any, view: Any) -> Any:
    base = getattr(
        view, "_inference_mode_base" if torch.is_inference_mode_enabled() else "_base", None
    )
    return vars(mode).get(_BASES, {}).get(_storage_of(view), view if base is None else base)


def _byte_offset(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def _view_of(bases: Sequence[Tensor], view: list[int] | None, dtype: torch.dtype) -> Tensor | None:
    if view is None:
        return None
    index, offset, *layout = view
    base, sizes, strides = bases[index], layout[: len(layout) // 2], layout[len(layout) // 2 :]
    first = (_byte_offset(base) + offset) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(sizes, strides, first)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), first, sizes, strides)
