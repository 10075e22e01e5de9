"""Trains a small sequential recommender that is written against `torch.ops.fbgemm` alone.

One line, in `main`, puts it on seamops. The users are made up: each steps through the catalogue
with a stride of their own, so predicting the next item takes attention to the ones before.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional

import seamops

ITEMS, WIDTH, LONGEST, USERS = 32, 64, 12, 128
fbgemm = torch.ops.fbgemm


class Recommender(nn.Module):
    """Histories stay jagged, and are padded only for attention."""

    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.qkvu = nn.Linear(WIDTH, 4 * WIDTH)
        self.head = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, ITEMS)
        )

    def forward(self, history: Tensor, offsets: Tensor) -> Tensor:
        positions = self.positions.expand(len(offsets) - 1, -1, -1)
        x, _ = fbgemm.jagged_dense_elementwise_add_jagged_output(
            self.items(history), [offsets], positions
        )
        qkv, gate = self.qkvu(x).split((3 * WIDTH, WIDTH), dim=1)
        q, k, v = fbgemm.jagged_to_padded_dense(qkv, [offsets], [LONGEST]).chunk(3, dim=2)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        gated, _ = fbgemm.jagged_dense_elementwise_mul(gate.sigmoid(), [offsets], mixed)
        return self.head(x + gated)


def make_batch(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Each user's items, the items that follow them, and the offsets."""
    first, stride, lengths = (
        torch.randint(most, (USERS, 1), device=device) for most in (ITEMS, 4, LONGEST)
    )
    items = (first + (stride + 1) * torch.arange(LONGEST + 1, device=device)) % ITEMS
    offsets = fbgemm.asynchronous_complete_cumsum(lengths[:, 0] + 1)
    pairs, _ = fbgemm.dense_to_jagged(torch.stack((items[:, :-1], items[:, 1:]), dim=2), [offsets])
    return pairs[:, 0], pairs[:, 1], offsets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device

    seamops.fbgemm.install()

    torch.manual_seed(0)
    model = Recommender().to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(301):
        history, following, offsets = make_batch(device)
        loss = functional.cross_entropy(model(history, offsets), following)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
