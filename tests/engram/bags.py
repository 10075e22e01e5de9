"""What each rank does with `EngramTable.bag`. With no group, the same runs on one local table."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import scenarios
import seamops
from seamops._kit.jagged.sequence_reference import embedding_bag
from support import normal, raises_fault

ROWS = 23


def batch(step, rank):
    """Uneven and sometimes empty, with padding, repeats, and a bad id outside every bag."""
    ids = scenarios.batch(ROWS - 3, step, rank).flatten()
    cuts = torch.tensor([0, len(ids) // 3, len(ids) // 3, len(ids)])
    ids = torch.cat([torch.tensor([ROWS - 1]), ids, torch.tensor([10**6])])
    return ids, cuts + 1, normal(ids.shape, torch.float32, "cpu", step)


def bags_train(rank):
    """As one dense table would on all the ranks' batches."""
    kinds = [{}, {"max_ids_per_rank": ROWS}, {"storage": "host"}]
    for options, mode in zip(kinds * 2, itertools.cycle(["sum", "mean"])):
        table = rank.table(ROWS, **options)
        dense = normal((ROWS, scenarios.DIM), torch.float32, "cpu").requires_grad_()
        ours, theirs = seamops.optim.SGD(table, lr=0.1), torch.optim.SGD([dense], lr=0.1)
        for step in range(3):
            for other in range(rank.count):
                ids, offsets, weights = batch(step, other)
                weights = weights.requires_grad_() if step else None
                expected = embedding_bag(dense, ids, offsets, mode, weights)
                (expected.square().sum() / rank.count).backward()
                if other == rank.index:
                    own = expected, weights

            ids, offsets, weights = (each.to(rank.device) for each in batch(step, rank.index))
            weights = weights.requires_grad_() if step else None
            pooled = table.bag(ids, offsets, mode=mode, weights=weights)
            assert_close(pooled.cpu(), own[0], rtol=1e-4, atol=1e-4)
            pooled.square().sum().backward()
            if step:
                assert_close(weights.grad.cpu(), own[1].grad * rank.count, rtol=1e-4, atol=1e-4)
            for optimiser in (ours, theirs):
                optimiser.step()
                optimiser.zero_grad()
        seamops.synchronize()  # a GPU may still be writing to a host table
        rows = table.local_rows
        assert_close(table.weight.cpu(), dense[rows.start : rows.stop], rtol=1e-4, atol=1e-4)


def every_table_pools_to_the_same_bits(rank):
    ids, offsets, weights = (each.to(rank.device) for each in batch(1, rank.index))
    rows = normal((ROWS, scenarios.DIM), torch.float32, rank.device)
    scales = normal((ROWS, 3), torch.float32, rank.device, 1)
    for transport, is_fp8 in itertools.product(["all_to_all", "peer"], [False, True]):
        stored, given = (rows.to(torch.float8_e4m3fn), scales) if is_fp8 else (rows, None)
        options = {"dtype": stored.dtype, "scale_block": 4 if is_fp8 else None}
        table = rank.table(ROWS, transport=transport, out_dtype=torch.bfloat16, **options)
        table.write(stored, scales=given)
        expected = seamops.embedding_bag(
            stored, ids, offsets, weights=weights, scales=given, out_dtype=torch.bfloat16
        )
        assert torch.equal(table.bag(ids, offsets, weights=weights), expected)
        seamops.synchronize()
        rank.barrier()


def a_bad_bag_hangs_no_rank(rank):
    table = rank.table(ROWS)
    ids, offsets = (torch.tensor(each, device=rank.device) for each in ([1, 2], [0, 2]))
    if rank.index > 0:
        for _ in range(3):
            table.bag(ids, offsets)
    else:
        with raises_fault(rf"ids\[0\] is {ROWS}"):
            table.bag(ids.new_tensor([ROWS, 0]), offsets)
        with raises_fault(r"offsets\[1\] is 4"):
            table.bag(ids, offsets * 2)
        with pytest.raises(RuntimeError, match="offsets has shape"):
            table.bag(ids, offsets[None])
    assert table.bag(ids, offsets).any()
