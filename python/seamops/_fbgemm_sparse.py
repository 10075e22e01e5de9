"""FBGEMM's operators that reorder, select and sum the sequences of sparse features."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seamops._bag import sequence_of_rows, summed_by_id
from seamops._dtypes import ACTIVATION_TYPES
from seamops._embedding import embedding_fetch
from seamops._functional import known
from seamops._jagged import lengths_to_offsets
from seamops._sequences import jagged_reduce, jagged_select

_Permuted = tuple[Tensor, Tensor, Tensor | None]


def _take(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, but a negative place gives 0, and one past the end a fault."""
    return embedding_fetch(values[:, None], places).squeeze(-1)


def _rising(offsets: Tensor) -> Tensor:
    """Returns the same offsets, and reports a fault if one is negative or decreases."""
    return lengths_to_offsets(torch.nn.functional.pad(offsets, (1, 0)).diff())[1:]


def _at_most(offsets: Tensor, rows: int) -> Tensor:
    """Returns the same offsets in int64, and reports a fault if one is past `rows`."""
    return _take(torch.arange(rows + 1, device=offsets.device), offsets)


def _as_index(name: str, indices: Tensor) -> Tensor:
    """In int64. Arithmetic on them would hide another dtype from the operators' own checks."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{name} has dtype {indices.dtype}, expected int32 or int64")
    return indices.long()


def _select(
    values: Tensor, weights: Tensor | None, offsets: Tensor, indices: Tensor, total: int | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The selected lengths, values and weights, with one host sync at most."""
    values, new_offsets = jagged_select(values, offsets, indices, total_length=total)
    if weights is not None:
        weights, _ = jagged_select(weights, offsets, indices, total_length=values.shape[0])
    return new_offsets.diff(), values, weights


def _permute_1d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    total: int | None = None,
) -> _Permuted:
    return _select(values, weights, lengths_to_offsets(lengths.flatten()), permute, total)


def _permute_2d(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor | None = None,
    total: int | None = None,
) -> _Permuted:
    """All of a feature's sequences move as one."""
    if lengths.dim() != 2:
        raise RuntimeError(
            f"permute_2D_sparse_data: lengths has shape {list(lengths.shape)}, expected [T, B]"
        )
    offsets = lengths_to_offsets(lengths_to_offsets(lengths)[:, -1].long())
    _, values, weights = _select(values, weights, offsets, permute, total)
    return embedding_fetch(lengths, permute), values, weights


def _permute_2d_of_flat_lengths(
    permute: Tensor, lengths: Tensor, values: Tensor, stride: int, *rest: Any
) -> _Permuted:
    lengths, values, weights = _permute_2d(permute, lengths.reshape(-1, stride), values, *rest)
    return lengths.flatten(), values, weights


def _index_select(
    values: Tensor, lengths: Tensor, indices: Tensor, total: int | None = None
) -> list[Tensor]:
    lengths, values, _ = _permute_1d(indices, lengths, values, None, total)
    return [values, lengths]


def _select_from_each_key(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: int,
    weights: Tensor | None = None,
    total: int | None = None,
) -> list[Tensor]:
    """An index outside the batch is a fault at the first key or the last."""
    keys = _quotient("keyed_jagged_index_select_dim1: lengths", lengths.numel(), batch_size)
    indices = _as_index("keyed_jagged_index_select_dim1: indices", indices)
    sequences = torch.arange(keys, device=indices.device)[:, None] * batch_size + indices
    new_lengths, values, weights = _select(values, weights, offsets, sequences.flatten(), total)
    return [values, new_lengths.to(lengths.dtype), *([] if weights is None else [weights])]


def _quotient(name: str, count: int, divisor: int) -> Any:
    if known(count % torch.sym_max(divisor, 1) != 0) or (known(divisor <= 0) and count != 0):
        raise RuntimeError(f"{name} has {count} sequences, expected a multiple of {divisor}")
    return count // torch.sym_max(divisor, 1)


def _sources_of_ads(batch_offsets: Tensor, features: int, ads: int, broadcast: bool) -> Tensor:
    """For each place in `[feature, ad]`, its place in `[request, feature, ad]`, or -1.

    With `broadcast`, a request has one sequence for all of its ads.
    """
    offsets = _at_most(_rising(_as_index("reorder_batched_ad: batch_offsets", batch_offsets)), ads)
    request = sequence_of_rows(offsets, ads)
    feature = torch.arange(features, device=offsets.device)[:, None]
    if broadcast:
        places = request * features + feature
    else:
        first, count = _take(offsets, request), _take(offsets.diff(), request)
        places = first * (features - 1) + feature * count + torch.arange(ads, device=offsets.device)
    return torch.where(request >= 0, places, -1).flatten()


def _reorder_lengths(
    lengths: Tensor, batch_offsets: Tensor, ads: int, broadcast: bool = False, most_ads: int = 0
) -> Tensor:
    if most_ads > 0 and (broadcast or most_ads < ads):
        raise RuntimeError(
            f"reorder_batched_ad_lengths: max_batch_size is {most_ads}, expected 0 with "
            f"broadcast_lengths, and otherwise 0 or at least num_ads_in_batch, {ads}"
        )
    each = batch_offsets.numel() - 1 if broadcast else ads
    features = _quotient("reorder_batched_ad_lengths: cat_ad_lengths", lengths.numel(), each)
    sources = _sources_of_ads(batch_offsets, features, most_ads if most_ads > 0 else ads, broadcast)
    reordered = _take(lengths.flatten(), sources)
    return reordered if broadcast or most_ads > 0 else reordered.view(lengths.shape)


def _reorder_indices(
    offsets: Tensor,
    values: Tensor,
    reordered_offsets: Tensor,
    batch_offsets: Tensor,
    ads: int,
    broadcast: bool = False,
    total: int = -1,
) -> Tensor:
    name, sequences = "reorder_batched_ad_indices", offsets.numel() - 1
    if broadcast and known(total < 0):
        raise RuntimeError(f"{name}: num_indices_after_broadcast is {total}, expected at least 0")
    features = _quotient(f"{name}: reordered_cat_ad_offsets", reordered_offsets.numel() - 1, ads)
    sources = _sources_of_ads(batch_offsets, features, ads, broadcast)
    # Places that no ad has, in a padded batch, select one more sequence, which is empty.
    sources = torch.where(sources < 0, sequences, sources + (sources >= sequences))
    offsets = torch.cat([offsets, offsets[-1:]])
    total = total if broadcast else values.shape[0]
    return jagged_select(values, offsets, sources, total_length=total)[0]


def _segment_sum(batch_size: int, segments: Tensor, values: Tensor) -> Tensor:
    offsets, values = _as_index("segment_sum_csr: csr_seg", segments) * batch_size, values.flatten()
    if values.dtype == torch.bool:
        raise RuntimeError("segment_sum_csr: values has dtype torch.bool, expected numbers")
    if values.dtype in ACTIVATION_TYPES:
        return jagged_reduce(values, offsets)
    offsets = _rising(offsets)
    if not values.is_floating_point():  # differences of running sums are exact, even if those wrap
        before = torch.nn.functional.pad(values.cumsum(0, dtype=torch.int64), (1, 0))
        return _take(before, offsets).diff().to(values.dtype)
    sequences = sequence_of_rows(_at_most(offsets, values.shape[0]), values.shape[0])
    return summed_by_id(values[:, None], sequences, offsets.shape[0] - 1, values.dtype)[:, 0]


def _offsets_range(starts: Tensor, size: int) -> Tensor:
    """Each row's place in its sequence. The last sequence runs to the end."""
    rows, offsets = torch.arange(size, device=starts.device), _at_most(_rising(starts), size)
    sequences = torch.searchsorted(offsets, rows, right=True) - 1
    return (rows - _take(offsets, sequences)).to(starts.dtype)


def _invert(permute: Tensor) -> Tensor:
    return permute.argsort(stable=True).to(permute.dtype)


_PERMUTED = "Tensor? weights=None, SymInt? permuted_lengths_sum=None) -> (Tensor, Tensor, Tensor?)"

OPERATORS: dict[str, Callable[..., Any]] = {
    "permute_1D_sparse_data(Tensor permute, Tensor lengths, Tensor values,"
    f" {_PERMUTED}": _permute_1d,
    "permute_2D_sparse_data(Tensor permute, Tensor lengths, Tensor values,"
    f" {_PERMUTED}": _permute_2d,
    "permute_2D_sparse_data_input1D(Tensor permute, Tensor lengths, Tensor values, SymInt stride,"
    f" {_PERMUTED}": _permute_2d_of_flat_lengths,
    "jagged_index_select(Tensor values, Tensor lengths, Tensor indices,"
    " int? num_dense_output_rows=None) -> Tensor[]": _index_select,
    "keyed_jagged_index_select_dim1(Tensor values, Tensor lengths, Tensor offsets, Tensor indices,"
    " SymInt batch_size, Tensor? weights=None, SymInt? selected_lengths_sum=None)"
    " -> Tensor[]": _select_from_each_key,
    "reorder_batched_ad_lengths(Tensor cat_ad_lengths, Tensor batch_offsets,"
    " SymInt num_ads_in_batch, bool broadcast_lengths=False, SymInt max_batch_size=0)"
    " -> Tensor": _reorder_lengths,
    "reorder_batched_ad_indices(Tensor cat_ad_offsets, Tensor cat_ad_indices,"
    " Tensor reordered_cat_ad_offsets, Tensor batch_offsets, SymInt num_ads_in_batch,"
    " bool broadcast_indices=False, SymInt num_indices_after_broadcast=-1)"
    " -> Tensor": _reorder_indices,
    "segment_sum_csr(SymInt batch_size, Tensor csr_seg, Tensor values) -> Tensor": _segment_sum,
    "offsets_range(Tensor offsets, SymInt range_size) -> Tensor": _offsets_range,
    "invert_permute(Tensor permute) -> Tensor": _invert,
}
