"""The prologue in plain PyTorch, step by step as the contract words it."""

from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]


def destinations(args: Arguments) -> tuple[Tensor, Tensor | None]:
    if args["k_cache"] is not None:
        return args["k_cache"], args["v_cache"]
    return args["k_out"], args.get("v_out")


def width_in(args: Arguments, destination: Tensor) -> int:
    """A head's width in this cache or output. A byte of fp4 holds two of its elements."""
    dtype = args.get("kv_dtype") if destination.dtype == torch.uint8 else destination.dtype
    return destination.shape[-1] * (2 if dtype == torch.float4_e2m1fn_x2 else 1)


def split(args: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    qkv = args["qkv"]
    if not isinstance(qkv, Tensor):
        return qkv[0], qkv[1], qkv[2]
    if qkv.dim() == 3:
        heads = args["kv_heads"] if "kv_heads" in args else destinations(args)[0].shape[-2]
        q, k, v = qkv.split([qkv.shape[1] - 2 * heads, heads, heads], dim=1)
        return q, k, v
    k_to, v_to = destinations(args)
    heads, width = k_to.shape[-2], width_in(args, k_to)
    v_width = width if v_to is None else width_in(args, v_to)
    if v_to is None and args.get("q_out") is not None and heads:
        v_width = (qkv.shape[1] - (args["q_out"].shape[1] + heads) * width) // heads
    q_columns = qkv.shape[1] - heads * (width + v_width)
    q, k, v = qkv.split([q_columns, heads * width, heads * v_width], dim=1)
    return (
        q.unflatten(1, (q_columns // width, width)),
        k.unflatten(1, (heads, width)),
        v.unflatten(1, (heads, v_width)),
    )


def locate(args: Arguments, tokens: int, device: torch.device) -> tuple[Tensor | None, Tensor]:
    """Each token's positions, and its slot or -1."""
    slots = torch.full((tokens,), -1, device=device)
    if (given := args.get("slot_mapping")) is not None:
        slots[: len(given)] = given
    if args.get("query_start_loc") is None:
        return args.get("positions"), slots
    starts, lengths = args["query_start_loc"].tolist(), args["seq_lens"].tolist()
    positions = [0] * tokens
    for start, end, length in zip(starts, starts[1:], lengths, strict=False):
        positions[start:end] = range(length - (end - start), length)
    slots[starts[-1] :] = -1
    return torch.tensor(positions, dtype=torch.int64, device=device), slots


def mrope_axes(section: tuple[int, int, int], interleaved: bool) -> list[int]:
    t, h, w = section
    if not interleaved:
        return [0] * t + [1] * h + [2] * w
    return [
        1 if j % 3 == 1 and j < 3 * h else 2 if j % 3 == 2 and j < 3 * w else 0
        for j in range(t + h + w)
    ]


def table_bytes_read(args: Arguments, positions: Tensor) -> int:
    """The distinct bytes of `cos_sin` that these positions name."""
    table: Tensor = args["cos_sin"]
    axes = [0] * (table.shape[1] // 2)
    if section := args.get("mrope_section"):
        axes = mrope_axes(section, args["mrope_interleaved"])
    used = sum(
        axes.count(axis) * len(row.unique()) for axis, row in enumerate(torch.atleast_2d(positions))
    )
    return 2 * used * table.element_size()


def angles(args: Arguments, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines, each `[T, 1, R/2]`."""
    rows = args["cos_sin"][positions.long()]
    if args.get("mrope_section") is not None:
        axes = mrope_axes(args["mrope_section"], args.get("mrope_interleaved", False)) * 2
        index = torch.tensor(axes, dtype=torch.int64, device=rows.device)
        rows = rows.gather(0, index.expand(1, *rows.shape[1:]))[0]
    pairs = rows.shape[-1] // 2
    return rows[:, None, :pairs], rows[:, None, pairs:]


def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: str, start: int = 0) -> Tensor:
    pairs = cos.shape[-1]
    before, span, rest = x.split([start, 2 * pairs, x.shape[-1] - start - 2 * pairs], dim=-1)
    if pairing == "neox":
        a, b = span[..., :pairs], span[..., pairs:]
        return torch.cat((before, a * cos - b * sin, b * cos + a * sin, rest), dim=-1)
    a, b = span[..., 0::2], span[..., 1::2]
    turned = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1).flatten(-2)
    return torch.cat((before, turned, rest), dim=-1)


class Steps:
    """What happens to Q, K or V before any rotation. Each step computes in its input's dtype."""

    def __init__(self, args: Arguments, name: str, positions: Tensor | None) -> None:
        self._args = args
        self.gamma: Tensor | None = args.get(f"{name}_gamma")
        self.offset: float = args.get("gamma_offset", 0.0)
        self.is_normed = bool(args.get("v_norm")) if name == "v" else self.gamma is not None
        self.norms_last = bool(args.get("norm_after_rope"))
        self.axes = (1, 2) if name != "v" and args.get("norm_across_heads") else (2,)
        self.multiplier: Tensor | None = args.get(f"{name}_multiplier")
        self.angles = None
        if name != "v" and args["cos_sin"] is not None and positions is not None:
            self.angles = angles(args, positions)

    @property
    def changes_nothing(self) -> bool:
        return not self.is_normed and self.angles is None and self.multiplier is None

    def __call__(self, x: Tensor) -> Tensor:
        x = self.norm(self.turn(x)) if self.norms_last else self.turn(self.norm(x))
        return x if self.multiplier is None else x * self.multiplier[:, None, None]

    def rms(self, x: Tensor) -> Tensor:
        eps: float = self._args.get("eps", 1e-6)
        return (x.square().mean(self.axes, keepdim=True) + eps).sqrt()

    def by_heads(self, gamma: Tensor, x: Tensor) -> Tensor:
        return gamma.to(x.dtype).reshape(x.shape[self.axes[0] :])

    def norm(self, x: Tensor) -> Tensor:
        if not self.is_normed:
            return x
        normed = x / self.rms(x)
        if self.gamma is None:
            return normed
        return normed * (self.by_heads(self.gamma, x) + self.offset)

    def turn(self, x: Tensor, by: tuple[Tensor, Tensor] | None = None) -> Tensor:
        if self.angles is None:
            return x
        cos, sin = (each.to(x.dtype) for each in by or self.angles)
        pairing, start = self._args.get("pairing", "neox"), self._args.get("rope_start", 0)
        return rope(x, cos, sin, pairing, start)
