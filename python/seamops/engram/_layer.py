"""The layer of DeepSeek's paper "Conditional Memory via Scalable Lookup"."""

import contextlib
import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seamops._causal_conv import refuse_recomputing
from seamops._embedding import ngram_hash
from seamops._runtime import deferred_faults
from seamops.engram import _mixing
from seamops.engram._decoding import DecodeState
from seamops.engram._fetch import Fetch
from seamops.engram._parents import Reachable
from seamops.engram._sequences import Sequences
from seamops.engram._storage import no_saved_value
from seamops.engram._table import EngramTable

LAYOUT_KEY = "hash_layout"
# As in DeepSeek's demo.
_GATE_EPS = torch.finfo(torch.float32).eps
_CONV_NORM_EPS = 1e-5


class EngramLayer(Reachable):
    """Looks up each token's n-grams, gates them by the hidden state, and convolves them causally.

    It returns what to add to the hidden state.

    Args:
        hidden_size: of each of the `hc_mult` branches of the residual stream.
        multipliers, table_sizes: one layer's, from `hash_parameters`.
        head_dim: the width of a table row.
        kernel_size: the convolution's taps. With 0 there is no convolution.
        bias: whether the two projections have one.
        eps: of all three norms. By default each has that of DeepSeek's demo.
        gamma_offset: is added to the norms' weights.
        token_map, pad_id, boundary_id: as for `ngram_hash`.
        table_options: go to `EngramTable`.
    """

    conv_norm: nn.Parameter | None
    conv_weight: nn.Parameter | None
    # For pickles from before these options.
    eps: float | None = None
    gamma_offset = 0.0
    boundary_id: int | None = None

    def __init__(
        self,
        hidden_size: int,
        multipliers: Tensor,
        table_sizes: Tensor,
        head_dim: int,
        *,
        hc_mult: int = 1,
        kernel_size: int = 4,
        bias: bool = True,
        eps: float | None = None,
        gamma_offset: float = 0.0,
        token_map: Tensor | None = None,
        pad_id: int = 0,
        boundary_id: int | None = None,
        device: torch.device | str | int | None = None,
        **table_options: Any,
    ) -> None:
        super().__init__()
        if kernel_size < 0:
            raise RuntimeError(f"EngramLayer: kernel_size is {kernel_size}, expected at least 0")
        if eps is not None and not eps > 0:
            raise RuntimeError(f"EngramLayer: eps is {eps}, expected more than 0")
        self.hidden_size, self.hc_mult, self.pad_id = hidden_size, hc_mult, pad_id
        self.eps, self.gamma_offset, self.boundary_id = eps, gamma_offset, boundary_id
        self.table = EngramTable(int(table_sizes.sum()), head_dim, device=device, **table_options)
        # Not buffers, which a checkpoint of another layout would silently overwrite.
        self._hashing = {"multipliers": multipliers, "table_sizes": table_sizes}
        if token_map is not None:
            self._hashing["token_map"] = token_map
        described = repr([pad_id, *(tensor.tolist() for tensor in self._hashing.values())])
        if boundary_id is not None:
            described += f" up to {boundary_id}"
        self._layout = list(hashlib.sha256(described.encode()).digest())
        self._move_hashing()

        with self.table.device:
            width, channels = table_sizes.numel() * head_dim, hc_mult * hidden_size
            self.key_proj = nn.Linear(width, channels, bias)
            self.value_proj = nn.Linear(width, hidden_size, bias)
            self.key_norm, self.query_norm, conv_norm = (
                nn.Parameter(torch.full((hc_mult, hidden_size), 1.0 - gamma_offset))
                for _ in range(3)
            )
            # Zero, as in the paper, so that the layer starts without it.
            taps = nn.Parameter(torch.zeros(kernel_size, hc_mult, hidden_size))
            self.conv_norm, self.conv_weight = (conv_norm, taps) if kernel_size else (None, None)
        self._dilation = len(multipliers)
        self._reach = max(kernel_size - 1, 0) * self._dilation

    @property
    def hash_layout(self) -> Tensor:
        """A digest of all that decides which n-gram a row belongs to."""
        return torch.tensor(self._layout, dtype=torch.uint8, device="cpu")

    def new_state(self, batch: int, *, speculative: int = 0) -> DecodeState:
        """For decoding in `batch` slots, each of which can take back `speculative` tokens."""
        if speculative < 0:
            raise RuntimeError(f"EngramLayer: speculative is {speculative}, expected at least 0")
        tokens = torch.full((batch, self._dilation - 1 + speculative), -1, device=self.table.device)
        conv = self.key_norm.new_zeros(self._conv_shape(batch, speculative))
        return DecodeState(tokens, conv, speculative)

    def prefetch(
        self,
        tokens: Tensor,
        state: DecodeState | None = None,
        *,
        offsets: Tensor | None = None,
        mask: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Fetch:
        """Starts the lookup for `tokens`. Give the result to `forward` in their place.

        It takes the arguments of `forward`, which is then given only the same `state`.
        """
        sequences = Sequences.of(tokens.shape, offsets, mask, slots)
        self._check_state(state, sequences)
        tokens = sequences.packed(tokens)
        # The call that uses it may need a gradient, though this one does not.
        ids, sequences = self._hashed(tokens, state, sequences, self.table._anchor.requires_grad)
        fetch = self.table.fetch(ids)
        fetch._sequences = sequences.for_later(has_state=state is not None)
        if state is not None:
            state._push_tokens(tokens, sequences.offsets, slots)
        return fetch

    def forward(
        self,
        hidden: Tensor,
        tokens: Tensor | Fetch,
        state: DecodeState | None = None,
        *,
        offsets: Tensor | None = None,
        mask: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        """Each sequence gets the result that it has alone, and padding gets zeros.

        Args:
            hidden: `[*tokens.shape, hc_mult, hidden_size]`. One branch needs no axis of its own.
            tokens: `[B, S]`, or `[T]` with `offsets`. A negative one is padding, after which a new
                sequence starts.
            state: the tokens follow those of earlier calls, and it moves on in place.
            offsets: `[B + 1]`, where each sequence starts among the flattened tokens.
            mask: `[B, S]`. Tokens where it is zero are left out, as if they were not there.
            slots: `[B]`, each sequence's own slot of the state. A negative one has no state.
        """
        given = {"offsets": offsets, "mask": mask, "slots": slots}
        given = {name: tensor for name, tensor in given.items() if tensor is not None}
        if isinstance(tokens, Tensor) and self._has_own_prefetch():
            tokens, given = self.prefetch(tokens, state, **given), {}
        sequences = _sequences_of(tokens, state, given)
        query = sequences.packed(self._in_branches(hidden, sequences.shape))
        self._check_state(state, sequences)
        if isinstance(tokens, Fetch):
            rows = self.table(tokens)
            rows = rows if tokens._sequences else sequences.packed(rows)
        else:
            tokens = sequences.packed(tokens)
            ids, sequences = self._hashed(tokens, state, sequences, torch.is_grad_enabled())
            rows = self.table(ids)
        memory = rows.flatten(-2).to(self.key_norm.dtype)
        key = self.key_proj(memory).unflatten(-1, (self.hc_mult, self.hidden_size))
        out = self._mixed(query, key, self.value_proj(memory), state, sequences)
        if state is not None and isinstance(tokens, Tensor):
            # The convolution's state has moved on, so an earlier call's fault must not stop this.
            with contextlib.nullcontext() if torch.compiler.is_compiling() else deferred_faults():
                state._push_tokens(tokens, sequences.offsets, sequences.slots)
        return sequences.unpacked(out).view(hidden.shape)

    @torch.no_grad()
    def load_demo_weights(self, weights: Mapping[str, Tensor]) -> None:
        """From the `state_dict()` of the `Engram` module in DeepSeek's public demo."""

        def stacked(pattern: str) -> Tensor:
            return torch.stack([weights[pattern.format(branch)] for branch in range(self.hc_mult)])

        taps = weights["short_conv.conv.weight"][:, 0].T
        self.load_state_dict(
            {
                LAYOUT_KEY: self.hash_layout,
                "table.weight": weights["multi_head_embedding.embedding.weight"],
                "key_norm": stacked("norm1.{}.weight"),
                "query_norm": stacked("norm2.{}.weight"),
                "conv_norm": stacked("short_conv.norms.{}.weight"),
                "conv_weight": taps.unflatten(1, (self.hc_mult, -1)),
            }
            | {
                f"key_proj.{part}": stacked("key_projs.{}." + part).flatten(0, 1)
                for part in ("weight", "bias")
            }
            | {f"value_proj.{part}": weights[f"value_proj.{part}"] for part in ("weight", "bias")}
        )

    def _has_own_prefetch(self) -> bool:
        """A subclass's or a patch may change the tokens, so every call must pass through it."""
        return type(self).prefetch is not _PREFETCH or "prefetch" in self.__dict__

    def _in_branches(self, hidden: Tensor, shape: torch.Size) -> Tensor:
        query = hidden.unsqueeze(-2) if hidden.dim() == len(shape) + 1 else hidden
        if query.shape[len(shape) :] != (self.hc_mult, self.hidden_size):
            raise RuntimeError(
                f"EngramLayer: hidden has shape {list(hidden.shape)}, expected "
                f"[{'B, S' if len(shape) == 2 else 'T'}, {self.hc_mult}, {self.hidden_size}]"
            )
        if shape != query.shape[:-2]:
            raise RuntimeError(
                f"EngramLayer: tokens has shape {list(shape)}, expected "
                f"{list(query.shape[:-2])} like hidden"
            )
        if hidden.device != self.table.device:
            raise RuntimeError(
                f"EngramLayer: hidden is on device {hidden.device}, expected {self.table.device}"
            )
        return query

    def _conv_shape(self, slots: int, speculative: int) -> tuple[int, ...]:
        rows = 0 if self.conv_weight is None else self._reach + speculative
        return slots, rows, self.hc_mult, self.hidden_size

    def _check_state(self, state: DecodeState | None, sequences: Sequences) -> None:
        count, slots = sequences.size(), sequences.slots
        if slots is not None and (state is None or slots.shape != (count,)):
            raise RuntimeError(
                f"EngramLayer: slots has shape {list(slots.shape)}, expected [{count}], and a state"
            )
        if state is None:
            return
        refuse_recomputing("EngramLayer")
        count = count if slots is None else len(state.tokens)
        speculative = max(state.tokens.shape[-1] - self._dilation + 1, 0)
        for name, tensor, shape in (
            ("conv", state.conv, self._conv_shape(count, speculative)),
            ("tokens", state.tokens, (count, self._dilation - 1 + speculative)),
        ):
            if tensor.shape != shape:
                raise RuntimeError(
                    f"EngramLayer: state.{name} has shape {list(tensor.shape)}, expected "
                    f"{list(shape)}"
                )

    def _hashed(
        self, tokens: Tensor, state: DecodeState | None, sequences: Sequences, may_train: bool
    ) -> tuple[Tensor, Sequences]:
        """The ids, and the sequences with a note of which tokens are kept."""
        if self._hashing["multipliers"].device != self.table.device:
            self._move_hashing()  # the table was moved, or loaded, by itself
        held = None if state is None else state._tokens_of(sequences.slots)
        ids = ngram_hash(
            tokens,
            **self._hashing,
            pad_id=self.pad_id,
            offsets=sequences.offsets,
            history=None if held is None else held[:, 1 - self._dilation :],
            boundary_id=self.boundary_id,
        )
        kept = (tokens if sequences.offsets is None else torch.minimum(tokens, ids[:, 0])) >= 0
        if may_train:  # an optimiser changes even a row whose gradient is zero
            ids = torch.where(kept.unsqueeze(-1), ids, -1)
        return ids, sequences._replace(kept=kept)

    def _mixed(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        state: DecodeState | None,
        sequences: Sequences,
    ) -> Tensor:
        """The gate, the norm and the convolution.

        The state is updated last, so that a call that raises leaves it as it was.
        """
        gated = _mixing.gate(
            query,
            key,
            value,
            self.query_norm,
            self.key_norm,
            eps=self.eps or _GATE_EPS,
            gamma_offset=self.gamma_offset,
            mask=sequences.kept,
        )
        if self.conv_norm is None or self.conv_weight is None:
            return gated
        return _mixing.add_convolved(
            gated,
            self.conv_norm,
            self.eps or _CONV_NORM_EPS,
            self.gamma_offset,
            self.conv_weight.flatten(1),
            dilation=self._dilation,
            offsets=sequences.offsets,
            state=None if state is None else state._conv_rows(),
            slots=sequences.slots,
            mask=sequences.kept,
        )

    def _move_hashing(self) -> None:
        if self.table.device.type != "meta":
            self._hashing = {
                name: tensor.to(self.table.device) for name, tensor in self._hashing.items()
            }

    def _apply(self, *args: Any, **kwargs: Any) -> "EngramLayer":
        super()._apply(*args, **kwargs)
        self._move_hashing()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        """transformers loads a model by assigning a parameter to each key of its state dict."""
        if name != LAYOUT_KEY:
            super().__setattr__(name, value)
        elif isinstance(value, nn.Parameter):
            expect_same_layout(name, value, self.hash_layout)
        else:
            raise no_saved_value("EngramLayer", name)

    def _stored(self) -> dict[str, Tensor]:
        return {LAYOUT_KEY: self.hash_layout}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + LAYOUT_KEY] = self.hash_layout

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        expect_same_layout(
            prefix + LAYOUT_KEY, state.pop(prefix + LAYOUT_KEY, self.hash_layout), self.hash_layout
        )
        super()._load_from_state_dict(state, prefix, *args)


_PREFETCH = EngramLayer.prefetch


def _sequences_of(
    tokens: Tensor | Fetch, state: DecodeState | None, given: Mapping[str, Tensor | None]
) -> Sequences:
    offsets, mask, slots = given.get("offsets"), given.get("mask"), given.get("slots")
    if isinstance(tokens, Tensor):
        return Sequences.of(tokens.shape, offsets, mask, slots)
    if (sequences := tokens._sequences) is None:  # the table itself started it, on ids
        if mask is not None:
            raise RuntimeError(
                "EngramLayer: got mask, expected it with tokens and not with a fetch"
            )
        return Sequences.of(tokens._rows.shape[:-2], offsets, None, slots)
    if given:
        raise RuntimeError(f"EngramLayer: got {', '.join(given)}, expected only in its prefetch")
    if sequences.has_state != (state is not None):
        raise RuntimeError(
            "EngramLayer: expected a state in both prefetch and the call, or neither"
        )
    return sequences


def expect_same_layout(key: str, saved: Tensor, own: Tensor) -> None:
    if saved.tolist() != own.tolist():
        raise RuntimeError(
            f"{key} differs: the table was saved with other multipliers, table sizes, token map, "
            "pad_id or boundary_id, so its rows stand for other n-grams"
        )
