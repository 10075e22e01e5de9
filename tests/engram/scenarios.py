"""What each rank does in the distributed tests. With no group, the same runs on one local table."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing import assert_close

import seamops
from seamops import EngramTable
from seamops._kit.engram import reference
from seamops.engram import EngramLayer, hash_parameters, load_checkpoint, save_checkpoint
from support import forbid_host_sync, normal, raises_fault

DIM = 12


class Rank:
    def __init__(self, device, group, folder):
        self.device, self.group, self.folder = torch.device(device), group, folder
        self.index, self.count = (dist.get_rank(), dist.get_world_size()) if group else (0, 1)

    def table(self, rows, **options):
        table = EngramTable(rows, DIM, device=self.device, group=self.group, **options)
        if table.scales is None:
            table.write(normal((rows, DIM), torch.float32, "cpu"))
        return table

    def barrier(self):
        if self.group:
            dist.all_gather_object([None] * self.count, None)


def batch(rows, step, rank):
    """Uneven, sometimes empty, with padding and repeats."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    count = 0 if (step + rank) % 5 == 0 else int(torch.randint(1, 12, (), generator=generator))
    return torch.randint(-1, rows, (count, 2), generator=generator)


class PlainRowWiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (weight,) = self.param_groups[0]["params"]
        grad = weight.grad.to_dense()
        squares = self.state[weight]["sum"] = self.state[weight].get("sum", 0) + grad.square().mean(
            1, keepdim=True
        )
        weight -= self.param_groups[0]["lr"] * grad / (squares.sqrt() + 1e-8)


OPTIMISERS = {
    seamops.optim.SGD: torch.optim.SGD,
    seamops.optim.RowWiseAdagrad: PlainRowWiseAdagrad,
    seamops.optim.SparseAdam: torch.optim.SparseAdam,
}


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = table, nn.Linear(DIM, 3)

    def forward(self, ids):
        rows = self.table(ids if isinstance(self.table, EngramTable) else ids[ids >= 0])
        counted = 1 if rows.dim() == 2 else (ids >= 0)[..., None]
        return (self.head(rows).sin() * counted).sum()


def train_beside_one_process(rank, rows, optimiser, wrap=None, clip=None, **options):
    """Twenty steps, every third of two backward passes. With no `wrap` the head stays fixed."""
    table = rank.table(rows, **options)
    plain = Model(
        nn.Embedding.from_pretrained(
            normal((rows, DIM), torch.float32, "cpu"), freeze=False, sparse=True
        )
    )
    model = Model(table).to(rank.device)
    for each in (plain, model):
        each.head.requires_grad_(wrap is not None)
    wrapped = wrap(model) if wrap else model
    optimisers = [
        optimiser([table], lr=0.05),
        OPTIMISERS[optimiser](plain.table.parameters(), lr=0.05),
    ]
    optimisers += [torch.optim.SGD(each.head.parameters(), lr=0.02) for each in (model, plain)]
    share = 1 if options.get("grad_reduce") == "sum" else 1 / rank.count

    for step in range(20):
        for part in [step] if step % 3 else [step, 50 + step]:
            wrapped(batch(rows, part, rank.index).to(rank.device)).backward()
            (share * sum(plain(batch(rows, part, other)) for other in range(rank.count))).backward()
        if clip:
            grads = [plain.table.weight.grad, *(weight.grad for weight in plain.head.parameters())]
            norm = torch.cat([grad.to_dense().flatten() for grad in grads]).norm()
            assert_close(
                seamops.optim.clip_grad_norm_(model.parameters(), [table], clip).cpu(),
                norm,
                atol=1e-4,
                rtol=1e-4,
            )
            for grad in grads:
                grad *= min(clip / (float(norm) + 1e-6), 1)
        for each in optimisers:
            each.step()
            each.zero_grad()
    seamops.synchronize()
    own = plain.table.weight.detach()[table.local_rows.start : table.local_rows.stop]
    assert_close(table.weight.cpu(), own, atol=2e-5, rtol=1e-5)
    return model


def training(rank):
    # Five rows leave the last of four ranks none, and one row leaves the second of two none.
    for rows, optimiser in itertools.product((1, 5, 41), OPTIMISERS):
        train_beside_one_process(rank, rows, optimiser)
    train_beside_one_process(
        rank, 41, seamops.optim.SparseAdam, max_ids_per_rank=22, storage="host"
    )
    train_beside_one_process(
        rank, 5, seamops.optim.RowWiseAdagrad, max_ids_per_rank=5, grad_reduce="sum"
    )


def training_in_ddp_and_fsdp(rank):
    mesh = dist.DeviceMesh(rank.device.type, list(range(rank.count)))
    wraps = nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)
    for wrap, optimiser in itertools.product(wraps, OPTIMISERS):
        model = train_beside_one_process(rank, 41, optimiser, wrap, clip=3.0)
        before = model.table.weight.clone()
        assert_close(model.to(torch.bfloat16).table.weight, before, atol=0, rtol=0)
        assert model.state_dict()["table.weight"].placements == (Shard(0),)


def stochastic_rounding_does_not_depend_on_the_ranks(rank):
    tables = (
        rank.table(41, dtype=torch.bfloat16),
        Rank(rank.device, None, None).table(41, dtype=torch.bfloat16),
    )
    before = tables[1].weight.clone()
    for table in tables:
        table(torch.arange(41, device=rank.device)).backward(
            torch.full((41, DIM), 0.75, device=rank.device).bfloat16()
        )
        seamops.optim.SGD(table, lr=1e-3, seed=5).step()
    own = tables[0].local_rows
    assert torch.equal(tables[0].weight, tables[1].weight[own.start : own.stop])
    assert 0.05 < (tables[1].weight != before).float().mean() < 0.6


def fetches_in_flight(rank):
    """Each sees the writes before it and none after, whatever becomes of its ids."""
    for options in ({}, {"max_ids_per_rank": 41}, {"storage": "host"}, {"transport": "peer"}):
        table, started = rank.table(41, out_dtype=torch.bfloat16, **options), []
        for value in range(3):
            table.write(torch.arange(41.0, device=rank.device)[:, None].expand(41, DIM) + value)
            ids = torch.randint(41, (50_000,), device=rank.device)
            started.append((ids + value, table.fetch(ids)))
            ids.fill_(2**40)
            del ids
        for expected, fetch in reversed(started):
            assert (fetch.wait() == expected[:, None]).all()
        rank.barrier()


def fp8_tables(rank):
    codes = normal((5, DIM), torch.float8_e4m3fn, "cpu")
    exponents = torch.arange(120, 135, dtype=torch.uint8).view(5, 3).view(torch.float8_e8m0fnu)
    ids = torch.tensor([[4, -1, 0], [2, 4, rank.index]], device=rank.device)
    for transport, storage, scales in itertools.product(
        ("all_to_all", "peer"), ("device", "host"), (exponents, torch.arange(15.0).view(5, 3))
    ):
        table = rank.table(
            5,
            dtype=codes.dtype,
            scale_block=4,
            scale_dtype=scales.dtype,
            transport=transport,
            storage=storage,
        )
        table.write(codes[:2], scales=scales[:2])
        table.write(codes[2:], 2, scales=scales[2:])
        assert torch.equal(table(ids), reference.embedding_fetch(codes, ids, scales=scales))
        seamops.synchronize()
        rank.barrier()


def a_bad_id_hangs_no_rank(rank):
    is_last = rank.index == rank.count - 1
    for capacity, bad in [(None, 41), (2, 41)] + [(2, 2)] * bool(rank.group):
        table = rank.table(41, max_ids_per_rank=capacity)
        fetch = table.fetch(torch.tensor([0, bad if is_last else -1, 1], device=rank.device))
        if is_last:
            with raises_fault(rf"ids\[1\] is {bad}, expected"):
                fetch.wait()
        assert torch.equal(
            fetch.wait().cpu(),
            normal((41, DIM), torch.float32, "cpu")[[0, 0, 1]] * torch.tensor([[1], [0], [1]]),
        )
        rows, ids, count = table.fetch_grad(torch.ones(3, DIM, device=rank.device), fetch)
        assert ids[:count].tolist() == ([0, 1] if rank.index == 0 else [])
        assert (rows[:count] == rank.count).all()
        if rank.device.type == "cuda" and not rank.group:
            with raises_fault("embedding_grad"):
                pass


def a_fixed_size_makes_no_host_sync(rank):
    table = rank.table(41, max_ids_per_rank=22)
    optimiser, ids = seamops.optim.SparseAdam(table), batch(41, 1, rank.index).to(rank.device)
    table(ids).sum().backward()
    with forbid_host_sync():
        table(ids).sum().backward()
        seamops.optim.clip_grad_norm_([], [table], 1.0)
        optimiser.step()


def an_earlier_fault_waits_for_the_exchange(rank):
    table, ids = (
        rank.table(41, max_ids_per_rank=2),
        torch.tensor([99 * (rank.index == 0)], device=rank.device),
    )
    seamops.embedding_fetch(table.weight, ids)
    torch.cuda.synchronize()
    fetch = table.fetch(ids.clamp(max=1))
    table.fetch_grad(fetch.wait(), fetch)
    if rank.index == 0:
        with raises_fault(r"embedding_fetch: ids\[0\] is 99"):
            pass


def bytes_sent_are_as_documented(rank):
    """Each rank asks each owner for `each` distinct ids, twice over."""
    each, width, others = 5, 2 * DIM, rank.count - 1
    ids = torch.arange(40 * rank.count, device=rank.device)[::8].repeat(2)
    for capacity, counts_bytes, slots in ((None, 8, each), (7, 0, 7)):
        table = rank.table(40 * rank.count, dtype=torch.bfloat16, max_ids_per_rank=capacity)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
            table(ids).sum().backward()
        sent = [
            call.args[1][0].nbytes * (sum(call.args[3]) - call.args[3][rank.index])
            for call in exchange.call_args_list
        ]
        assert sum(sent[:-1]) == others * (counts_bytes + slots * (8 + width))
        assert sent[-1] == others * slots * 4 * DIM
        assert table.weight.nbytes == 40 * width
        assert table._gradients[0][0].nbytes == rank.count * slots * 4 * DIM


def loading_safetensors(rank):
    whole, paths = (
        normal((41, DIM), torch.bfloat16, "cpu", 9),
        [rank.folder / f"{part}.safetensors" for part in "ab"],
    )
    if rank.index == 0:
        for path, part in zip(paths, whole.split(25), strict=True):
            save_file({"rows": part.clone()}, path)
    rank.barrier()
    table = rank.table(41)
    with pytest.raises(RuntimeError, match="expected 41 rows in all"):
        table.load_safetensors(paths[0], "rows")
    with mock.patch.object(table, "_write", wraps=table._write) as write:
        table.load_safetensors(paths, "rows")
    assert sum(len(call.args[0]) for call in write.call_args_list) == len(table.local_rows)
    assert torch.equal(table(torch.arange(41, device=rank.device)).cpu(), whole.float())


def layer_and_optimisers(rank, seed=0, head_dim=4):
    layer = EngramLayer(
        8,
        *hash_parameters([1], 3, 2, 10, 20, seed)[0],
        head_dim,
        device=rank.device,
        group=rank.group,
    )
    for index, weight in enumerate(layer.parameters()):
        weight.data.copy_(torch.arange(weight.numel()).view_as(weight).add(index).sin() / 3)
    return layer, [
        seamops.optim.SparseAdam(layer.table, lr=0.1),
        torch.optim.AdamW(layer.parameters(), lr=0.01),
    ]


def train_layer(rank, layer, optimisers, steps):
    """Every rank has the same batch, so that any number of them gives the same result."""
    for step in steps:
        tokens = torch.arange(step, step + 18, device=rank.device).view(2, 9) ** 2 % 19
        hidden = (tokens[..., None] + torch.arange(8, device=rank.device) ** 2).cos()
        (layer(hidden, tokens) - hidden).square().sum().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


def saving(rank):
    layer, optimisers = layer_and_optimisers(rank)
    for step in range(3):
        train_layer(rank, layer, optimisers, [step])
        save_checkpoint(rank.folder / "checkpoint", layer, optimisers, extra={"step": step + 1})


def resuming(rank):
    layer, optimisers = layer_and_optimisers(rank)
    for changed, message in (
        ({"seed": 1}, "hash_layout differs"),
        ({"head_dim": 5}, r"table.weight has shape \[60, 4\]"),
    ):
        other, others = layer_and_optimisers(rank, **changed)
        before = copy.deepcopy(other.value_proj.bias)
        with pytest.raises(RuntimeError, match=message):
            load_checkpoint(rank.folder / "checkpoint", other, others)
        assert not other.table.weight.any()
        assert torch.equal(other.value_proj.bias, before)

    assert load_checkpoint(rank.folder / "checkpoint", layer, optimisers) == {"step": 3}
    train_layer(rank, layer, optimisers, range(3, 6))
    alone = Rank(rank.device, None, None)
    straight, theirs = layer_and_optimisers(alone)
    train_layer(alone, straight, theirs, range(6))
    own = layer.table.local_rows
    assert_close(
        layer.table.weight, straight.table.weight[own.start : own.stop], atol=1e-4, rtol=1e-4
    )
    assert_close(list(layer.parameters()), list(straight.parameters()), atol=1e-4, rtol=1e-4)
