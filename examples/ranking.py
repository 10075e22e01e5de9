"""Trains a small ranking model with pooled and sequence features, on seamops alone.

    python examples/ranking.py
    torchrun --nproc-per-node=2 examples/ranking.py    # shards the tables

The users are made up. One clicks on a candidate if its genre is among their interests, a pooled
feature, or if it is in their history, a sequence. The model needs both to be always right.
"""

import argparse
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import seamops

ITEMS, GENRES, WIDTH, LONGEST, USERS = 40, 8, 32, 12, 256


class Batch(NamedTuple):
    interests: Tensor
    interest_offsets: Tensor
    history: Tensor
    history_offsets: Tensor
    candidates: Tensor  # one for each user
    clicks: Tensor


class Ranker(nn.Module):
    """Scores one candidate for each user. Histories stay jagged, and nothing is padded."""

    def __init__(self, device: torch.device, group: Any) -> None:
        super().__init__()
        self.genres = seamops.EngramTable(GENRES, WIDTH, device=device, group=group)
        self.items = seamops.EngramTable(ITEMS, WIDTH, device=device, group=group)
        for table in (self.genres, self.items):
            table.write(torch.randn(table.num_rows, WIDTH))
        self.encoder = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 1))

    def forward(self, batch: Batch) -> Tensor:
        interests = self.genres.bag(batch.interests, batch.interest_offsets)

        # As in HSTU, the candidate follows the history through one lookup and one encoder.
        offsets, users = batch.history_offsets, len(batch.candidates)
        one_each = torch.arange(users + 1, device=offsets.device)
        ids, _ = seamops.jagged_concat(batch.history, offsets, batch.candidates, one_each)
        history, candidates = seamops.jagged_split(
            self.encoder(self.items(ids)),
            offsets,
            one_each,
            a_length=len(batch.history),
            b_length=users,
        )

        # Each item of a history meets its user's candidate, and the best match counts.
        owners = torch.repeat_interleave(offsets.diff(), output_size=len(history))
        rivals, _ = seamops.jagged_select(candidates, one_each, owners, total_length=len(history))
        likeness = functional.cosine_similarity(history, rivals)
        seen = seamops.jagged_reduce(likeness, offsets, "max")

        features = torch.cat([interests * candidates, seen[:, None].expand(-1, WIDTH)], dim=1)
        return self.head(features)[:, 0]


def make_batch(device: torch.device) -> Batch:
    likes = torch.rand(USERS, GENRES) < 0.25
    items, lengths = torch.randint(ITEMS, (USERS, LONGEST)), torch.randint(LONGEST + 1, (USERS,))
    is_real = torch.arange(LONGEST) < lengths[:, None]
    candidates = torch.randint(ITEMS, (USERS,))
    is_seen = (is_real & (items == candidates[:, None])).any(1)
    tensors = (
        likes.nonzero()[:, 1],
        seamops.lengths_to_offsets(likes.sum(1)),
        items[is_real],
        seamops.lengths_to_offsets(lengths),
        candidates,
        (likes[torch.arange(USERS), candidates % GENRES] | is_seen).float(),
    )
    return Batch(*(tensor.to(device) for tensor in tensors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device, rank, group = torch.device(parser.parse_args().device), 0, None
    if "RANK" in os.environ:
        cards = torch.cuda.device_count() if device.type == "cuda" else 0
        if cards:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % cards)
        has_own_card = cards >= int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("nccl" if has_own_card else "gloo")
        rank, group = dist.get_rank(), dist.group.WORLD

    torch.manual_seed(0)
    ranker = Ranker(device, group).to(device)
    model = nn.parallel.DistributedDataParallel(ranker) if group else ranker
    optimisers = (
        torch.optim.Adam(ranker.parameters(), lr=1e-2),
        seamops.optim.RowWiseAdagrad([ranker.genres, ranker.items], lr=0.3),
    )
    torch.manual_seed(1 + rank)
    for step in range(151):
        batch = make_batch(device)
        loss = functional.binary_cross_entropy_with_logits(model(batch), batch.clicks)
        loss.backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        if step % 50 == 0 and rank == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    if group:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
