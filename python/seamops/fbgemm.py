"""Serves FBGEMM's jagged operators, `torch.ops.fbgemm.*`, from seamops."""

import functools
import importlib
import importlib.util
import itertools
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from seamops import _fbgemm_sparse
from seamops._dtypes import ACTIVATION_TYPES
from seamops._functional import known
from seamops._jagged import dense_to_jagged, jagged_to_dense, lengths_to_offsets

__all__ = ["install"]

_Jagged = tuple[Tensor, list[Tensor]]


def install() -> list[str]:
    """Makes FBGEMM's jagged operators run on seamops, whether or not FBGEMM is installed.

    Calling it again changes nothing. docs/jagged.md lists the differences from FBGEMM.

    Returns:
        The operators' names.
    """
    _register()
    return [schema.partition("(")[0] for schema in _OPERATORS]


@functools.cache
def _register() -> torch.library.Library:
    """The registrations last as long as the library, which the cache holds."""
    _import_fbgemm()
    library = torch.library.Library("fbgemm", "FRAGMENT")
    for schema, function in _OPERATORS.items():
        name = schema.partition("(")[0]
        keys = ["CompositeImplicitAutograd"]
        if hasattr(torch.ops.fbgemm, name):
            # Each of FBGEMM's own kernels gives way only to one for a key as specific.
            keys += ["CPU", "CUDA", "AutogradCPU", "AutogradCUDA"]
        else:
            library.define(schema, tags=torch.Tag.pt2_compliant_tag)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for key in keys:
                library.impl(name, function, key, allow_override=True)
    return library


def _import_fbgemm() -> None:
    """Imports FBGEMM if it is installed. A later import would redefine our schemas, and abort."""
    if importlib.util.find_spec("fbgemm_gpu") is None:
        return
    try:
        importlib.import_module("fbgemm_gpu")
    except Exception as error:
        warnings.warn(f"FBGEMM is installed, but seamops cannot import it: {error}", stacklevel=4)


class _NegativeLengthError(ValueError, RuntimeError):
    """FBGEMM raises the first kind, and seamops the second."""


def _dense_to_jagged(
    dense: Tensor, offsets: list[Tensor], total_length: int | None = None
) -> _Jagged:
    if total_length is not None and known(total_length < 0):
        raise _NegativeLengthError(
            f"dense_to_jagged: total_L is {total_length}, expected at least 0"
        )
    return dense_to_jagged(dense, offsets, total_length), offsets


def _to_padded_dense(
    values: Tensor, offsets: Tensor | list[Tensor], max_lengths: int | list[int], padding: float = 0
) -> Tensor:
    is_integer = not (values.is_floating_point() or values.is_complex())
    # FBGEMM's schema makes every padding value a float, and cuts it to an integer.
    return jagged_to_dense(values, offsets, max_lengths, int(padding) if is_integer else padding)


def _fuses(values: Tensor, dense: Tensor) -> bool:
    """Otherwise PyTorch's own operator broadcasts and promotes, as it does in FBGEMM."""
    return (
        values.dtype == dense.dtype
        and values.dtype in ACTIVATION_TYPES
        and values.shape[1:] == dense.shape[-1:]
    )


def _add_to_dense(values: Tensor, offsets: list[Tensor], y: Tensor) -> Tensor:
    max_lengths = y.shape[1:-1]
    if _fuses(values, y) and y.shape[0] == offsets[0].numel() - 1:
        return jagged_to_dense(values, offsets, max_lengths, op="add", other=y)
    return jagged_to_dense(values, offsets, max_lengths) + y


def _apply_to_jagged(
    op: Literal["add", "mul"], values: Tensor, offsets: list[Tensor], *denses: Tensor
) -> _Jagged:
    for dense in denses:
        if _fuses(values, dense):
            values = dense_to_jagged(dense, offsets, op=op, other=values)
        else:
            values = getattr(torch, op)(values, dense_to_jagged(dense, offsets, values.shape[0]))
    return values, offsets


def _complete_cumsum(values: Tensor) -> Tensor:
    if values.dtype in (torch.int32, torch.int64):
        return lengths_to_offsets(values)
    return _running_sums(values)


def _running_sums(values: Tensor) -> Tensor:
    if values.dtype == torch.bool:
        raise RuntimeError("asynchronous_cumsum: t_in has dtype torch.bool, expected numbers")
    # Narrow integers are summed as int64, since Inductor's GPU scan cannot compile for them.
    return torch.nn.functional.pad(values.cumsum(-1).to(values.dtype), (1, 0))


def _cumsum(values: Tensor, *, inclusive: bool) -> Tensor:
    """FBGEMM runs on through all the dimensions. These need not be lengths, so may be negative."""
    sums = _running_sums(values.flatten())
    return (sums[1:] if inclusive else sums[:-1]).view(values.shape)


def _stacked_to_dense(
    values: Tensor, lengths: Tensor, starts: list[int], max_lengths: list[int], padding: int = 0
) -> list[Tensor]:
    if lengths.dim() != 2 or not lengths.shape[0] == len(max_lengths) == len(starts) - 1:
        raise RuntimeError(
            f"stacked_jagged_to_dense: lengths has shape {list(lengths.shape)}, expected "
            f"[keys, B], for {len(max_lengths)} max_lengths_per_key and "
            f"{len(starts)} offset_per_key"
        )
    sizes = [end - start for start, end in itertools.pairwise(starts)]
    # One split has one gradient, where each slice would have its own, as large as the values.
    parts = values[starts[0] : starts[-1]].split(sizes)
    keys = zip(parts, lengths_to_offsets(lengths), max_lengths, strict=True)
    return [jagged_to_dense(part, offsets, most, padding) for part, offsets, most in keys]


_OPERATORS: dict[str, Callable[..., Any]] = {
    "dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None)"
    " -> (Tensor, Tensor[])": _dense_to_jagged,
    "jagged_to_padded_dense(Tensor values, Tensor[] offsets, SymInt[] max_lengths,"
    " float padding_value=0.) -> Tensor": _to_padded_dense,
    "jagged_2d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length)"
    " -> Tensor": _to_padded_dense,
    "jagged_1d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length,"
    " int padding_value) -> Tensor": _to_padded_dense,
    "jagged_dense_elementwise_add(Tensor x_values, Tensor[] x_offsets, Tensor y)"
    " -> Tensor": _add_to_dense,
    "jagged_dense_elementwise_add_jagged_output(Tensor x_values, Tensor[] x_offsets, Tensor y)"
    " -> (Tensor, Tensor[])": functools.partial(_apply_to_jagged, "add"),
    "jagged_dense_dense_elementwise_add_jagged_output(Tensor x_values, Tensor[] x_offsets,"
    " Tensor y_0, Tensor y_1) -> (Tensor, Tensor[])": functools.partial(_apply_to_jagged, "add"),
    "jagged_dense_elementwise_mul(Tensor x_values, Tensor[] x_offsets, Tensor y)"
    " -> (Tensor, Tensor[])": functools.partial(_apply_to_jagged, "mul"),
    "asynchronous_complete_cumsum(Tensor t_in) -> Tensor": _complete_cumsum,
    "asynchronous_batched_complete_cumsum(Tensor values) -> Tensor": _complete_cumsum,
    "asynchronous_inclusive_cumsum(Tensor t_in) -> Tensor": functools.partial(
        _cumsum, inclusive=True
    ),
    "asynchronous_exclusive_cumsum(Tensor t_in) -> Tensor": functools.partial(
        _cumsum, inclusive=False
    ),
    "stacked_jagged_1d_to_dense(Tensor values, Tensor lengths, int[] offset_per_key,"
    " int[] max_lengths_per_key, int padding_value) -> Tensor[]": _stacked_to_dense,
    "stacked_jagged_2d_to_dense(Tensor values, Tensor lengths, int[] offset_per_key,"
    " int[] max_lengths_per_key, int padding_value=0) -> Tensor[]": _stacked_to_dense,
    **_fbgemm_sparse.OPERATORS,
}
