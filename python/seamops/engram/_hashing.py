"""The constants that `ngram_hash` takes, as DeepSeek's Engram makes them."""

import importlib
import itertools
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LARGEST_BASE = 2**40
_LAYER_SEED_STEP = 10007


def hash_parameters(
    layer_ids: Sequence[int],
    max_order: int,
    heads: int,
    base_size: int | Sequence[int],
    compressed_vocab_size: int,
    seed: int = 0,
) -> list[tuple[Tensor, Tensor]]:
    """For each layer: its multipliers, `[max_order]`, and table sizes, `[max_order - 1, heads]`.

    The sizes are the successive primes not yet used, from `base_size` up, which may be given for
    each order. So a layer's sizes depend on the layers before it.
    """
    given = base_size if isinstance(base_size, Iterable) else [base_size] * (max_order - 1)
    bases = list(map(operator.index, given))
    for name, value, least in (
        ("max_order", max_order, 2),
        ("heads", heads, 1),
        ("compressed_vocab_size", compressed_vocab_size, 1),
    ):
        if value < least:
            raise RuntimeError(f"hash_parameters: {name} is {value}, expected at least {least}")
    if len(bases) != max_order - 1 or not all(1 <= base <= _LARGEST_BASE for base in bases):
        raise RuntimeError(
            f"hash_parameters: base_size is {base_size}, expected one size, or "
            f"{max_order - 1}, from 1 to 2^40"
        )

    # Below this bound a token times its multiplier fits in int64.
    bound = max((2**63 - 1) // compressed_vocab_size // 2, 1)
    primes = {base: filter(_is_prime, itertools.count(base)) for base in bases}
    used: set[int] = set()

    def next_size(base: int) -> int:
        used.add(size := next(prime for prime in primes[base] if prime not in used))
        return size

    def multipliers(layer_id: int) -> Tensor:
        generator = np.random.default_rng(seed + _LAYER_SEED_STEP * layer_id)
        return 2 * torch.from_numpy(generator.integers(bound, size=max_order, dtype=np.int64)) + 1

    return [
        (
            multipliers(layer_id),
            torch.tensor([[next_size(base) for _ in range(heads)] for base in bases], device="cpu"),
        )
        for layer_id in layer_ids
    ]


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def compressed_token_map(tokenizer: Any) -> Tensor:
    """Merges a Hugging Face tokenizer's tokens that differ only in case, accents or spaces.

    Returns:
        An int64 `token_map`, with ids in order of first appearance. Its maximum plus one is the
        `compressed_vocab_size`.
    """
    normalizers = importlib.import_module("tokenizers.normalizers")
    steps = (normalizers.NFKC, normalizers.NFD, normalizers.StripAccents, normalizers.Lowercase)
    fold = normalizers.Sequence([step() for step in steps]).normalize_str
    strip = normalizers.Strip().normalize_str

    def meaning(token: int) -> str:
        text: str = tokenizer.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in text:  # only part of a character
            return tokenizer.convert_ids_to_tokens(token)
        spaced = re.sub(r"[ \t\r\n]+", " ", fold(text))
        return spaced if spaced == " " else strip(spaced) or text

    ids: dict[str, int] = {}
    return torch.tensor(
        [ids.setdefault(meaning(token), len(ids)) for token in range(len(tokenizer))], device="cpu"
    )
