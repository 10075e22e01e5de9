"""Trains a small byte-level language model with and without an Engram layer, and compares them.

    python examples/train_engram.py [--text FILE] [--checkpoint FOLDER]
    torchrun --standalone --nproc-per-node 2 examples/train_engram.py

By default the text is Python's own documentation. With `--checkpoint`, a run that was stopped
goes on from its last save, on any number of ranks.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

import seamops
from seamops.engram import EngramLayer, hash_parameters, load_checkpoint, save_checkpoint

BYTES, WIDTH, LENGTH, BATCH, SAVE_EVERY = 256, 96, 64, 32, 100


class LanguageModel(nn.Module):
    def __init__(self, with_engram: bool, device: torch.device, group: Any) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(BYTES, WIDTH), nn.Linear(WIDTH, BYTES)
        self.positions, self.norm = nn.Parameter(torch.randn(LENGTH, WIDTH)), nn.LayerNorm(WIDTH)
        self.first, self.second = (
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.engram = None
        if with_engram:
            ((multipliers, sizes),) = hash_parameters([1], 5, 2, 30_000, BYTES)
            self.engram = EngramLayer(WIDTH, multipliers, sizes, 16, device=device, group=group)
        self.to(device)

    def forward(self, window: Tensor) -> Tensor:
        """The loss of predicting each byte of the windows from those before it."""
        tokens = window[:, :-1]
        fetch = self.engram.prefetch(tokens) if self.engram else None  # runs beside the first block
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        x = self.first(self.embed(tokens) + self.positions, mask, is_causal=True)
        if self.engram:
            x = x + self.engram(x, fetch)
        logits = self.head(self.norm(self.second(x, mask, is_causal=True)))
        return functional.cross_entropy(logits.flatten(0, 1), window[:, 1:].flatten())


def read_text(path: Path | None) -> tuple[Tensor, Tensor]:
    """The first nine tenths to train on, and the last to hold out."""
    # Some topics repeat others' paragraphs, which would leak into the held-out part.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    try:
        data = path.read_bytes() if path else "\n\n".join(paragraphs).encode()
    except OSError as error:
        raise SystemExit(f"cannot read the text: {error}") from error
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16", errors="replace").encode()
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if len(data) < (least := 20 * (LENGTH + 1)):
        raise SystemExit(f"{path} has {len(data)} bytes, expected at least {least}")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]


def train(name: str, model: LanguageModel, text: Tensor, options: argparse.Namespace) -> None:
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    tables = [model.engram.table] if model.engram else []
    optimisers: list[torch.optim.Optimizer] = [torch.optim.AdamW(model.parameters(), lr=3e-3)]
    optimisers += [seamops.optim.SparseAdam(table, lr=2e-2) for table in tables]
    folder, done = options.checkpoint and options.checkpoint / name, 0
    if folder and (folder / "manifest.json").exists():
        done = load_checkpoint(folder, model, optimisers)["steps"]
        if rank == 0:
            print(f"{name}: resuming after step {done}")

    wrapped = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    windows = text.unfold(0, LENGTH + 1, 1)
    for step in track(range(done + 1, options.steps + 1), name, disable=rank > 0, transient=True):
        starts = torch.randint(
            len(windows), (BATCH,), generator=torch.Generator().manual_seed(step)
        )
        wrapped(windows[starts[rank::ranks]].to(options.device, torch.long)).backward()
        seamops.optim.clip_grad_norm_(model.parameters(), tables, 1.0)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        if folder and (step % SAVE_EVERY == 0 or step == options.steps):
            save_checkpoint(folder, model, optimisers, extra={"steps": step})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    training, held_out = read_text(options.text)
    if "RANK" in os.environ:
        cards = torch.cuda.device_count() if options.device == "cuda" else 0
        if cards:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % cards)
        has_own_card = cards >= int(os.environ["LOCAL_WORLD_SIZE"])
        dist.init_process_group("nccl" if has_own_card else "gloo")

    windows = held_out.unfold(0, LENGTH + 1, LENGTH)[:1024].to(options.device, torch.long)
    for name in ("plain", "engram"):
        model = LanguageModel(name == "engram", torch.device(options.device), dist.group.WORLD)
        train(name, model, training, options)
        with torch.no_grad():
            loss = model(windows).item()
        if os.environ.get("RANK", "0") == "0":
            print(f"{name}: held-out loss {loss:.4f} nats a byte")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
