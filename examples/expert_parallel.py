"""An expert-parallel MoE layer, whose result and gradients are checked against one rank's.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

Each rank has its own tokens and its own experts. The ranks gather all the tokens; each routes them
to its `local_experts` and combines what those give; and a reduce-scatter sums the parts and sends
each token home.
"""

import argparse
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

import seamops

TOKENS_EACH, HIDDEN, INNER, EXPERTS, TOP_K = 48, 64, 128, 8, 2


def gather(own: Tensor) -> Tensor:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own.contiguous())
    return torch.cat(parts)


def sum_and_scatter(everyones: Tensor) -> Tensor:
    parts = list(everyones.contiguous().chunk(dist.get_world_size()))
    own = torch.empty_like(parts[0])
    dist.reduce_scatter(own, parts)
    return own


class Exchange(torch.autograd.Function):
    """Each of the two collectives is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gathers: bool) -> Tensor:
        ctx.gathers = gathers
        return gather(tensor) if gathers else sum_and_scatter(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return sum_and_scatter(grad) if ctx.gathers else gather(grad), None


def experts(x: Tensor, router: Tensor, up: Tensor, down: Tensor, first: int = 0) -> Tensor:
    """What the experts from `first` on, whose weights are `up` and `down`, add to each token."""
    scores, ids = (x @ router).softmax(-1).topk(TOP_K)
    routing = seamops.moe_route(ids, EXPERTS, align=8, local_experts=(first, first + len(up)))
    ends = routing.offsets[1:]
    rows = seamops.moe_dispatch(x, routing)
    rows = grouped_mm(silu(grouped_mm(rows, up, offs=ends)), down, offs=ends)
    return seamops.moe_combine(rows, routing.token_table, scores)


def compare_with_one_rank(device: torch.device) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    shapes = (
        (ranks * TOKENS_EACH, HIDDEN),
        (HIDDEN, EXPERTS),
        (EXPERTS, HIDDEN, INNER),
        (EXPERTS, INNER, HIDDEN),
    )
    x, router, up, down = ((torch.randn(shape) / 4).to(device).requires_grad_() for shape in shapes)
    whole = experts(x, router, up, down)
    whole.square().sum().backward()

    def share(tensor: Any) -> Tensor:
        return tensor.detach().chunk(ranks)[rank]

    own_x, own_up, own_down = (share(tensor).requires_grad_() for tensor in (x, up, down))
    own_router = router.detach().requires_grad_()
    part = experts(Exchange.apply(own_x, True), own_router, own_up, own_down, rank * len(own_up))
    own = Exchange.apply(part, False)
    own.square().sum().backward()
    assert own_router.grad is not None
    dist.all_reduce(own_router.grad)

    pairs: list[tuple[Any, Any]] = [(own.detach(), share(whole)), (own_router.grad, router.grad)]
    pairs += [
        (mine.grad, share(full.grad)) for mine, full in ((own_x, x), (own_up, up), (own_down, down))
    ]
    return float(
        torch.stack([(got - wanted).norm() / wanted.norm() for got, wanted in pairs]).max()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device, ranks = torch.device(parser.parse_args().device), int(os.environ.get("WORLD_SIZE", "0"))
    if ranks == 0 or EXPERTS % ranks:
        parser.error(f"start it with torchrun, on a number of ranks that divides {EXPERTS}")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    # NCCL wants a GPU for each rank.
    dist.init_process_group(
        "nccl" if device.type == "cuda" and torch.cuda.device_count() >= ranks else "gloo"
    )
    error = compare_with_one_rank(device)
    print(f"rank {dist.get_rank()}: the result and gradients are within {error:.1e} of one rank's")
    dist.destroy_process_group()
    if not error < 1e-5:
        raise SystemExit("expected at most 1e-5")


if __name__ == "__main__":
    main()
