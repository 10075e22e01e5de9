"""Qwen4's n-gram layer: its hash, gate, norm and convolution, and its table in host memory.

The stock code has loops and helpers that no pattern can describe. So it is recognised by a digest
of each function's statements, and any other code, however close, keeps running as it is.
"""

import ast
import hashlib
import inspect
import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import seamops
from seamops._causal_conv import convolve
from seamops.engram._host_memory import mapped_zeros
from seamops.engram._mixing import MOST_TAPS, normed_and_itself
from seamops.transformers._classes import method_of
from seamops.transformers._patches import is_untouched
from seamops.transformers._rewriting import source
from seamops.transformers._rewriting.methods import Kind
from seamops.transformers._rewriting.patterns import find
from seamops.transformers._rewriting.program import Account, Program
from seamops.transformers._state import is_accelerated, stock_class
from seamops.transformers._support import UNFIT, is_local, require_runnable, runs

# As transformers 5.27 has them, by where a method finds each.
_EMBEDDING_FORWARD = "6fa1edef898bb0ba"
_EMBEDDING_HELPERS = {"type(self)._shift_right_ignore_eos": "e6be14df5af07e0a"}
_LAYER_FORWARD = "bce31a4317a47e3e"
_LAYER_HELPERS = {
    "type(self)._short_conv": "ac35ab051b3848a7",
    "causal_conv1d_fn": "313f950b0d28b0d2",
    "apply_mask_to_padding_states": "69e6dd41f5717347",
}
_NORM_METHODS = {"forward": "072c442d528d274c", "_norm": "2084fef46b6a8e8d"}
_NORMS = ("norm_query", "norm_key", "norm_conv")

_CONV_STATE = 1  # its place among a cache layer's states
_NOT_PLAIN = Account(stock=("one of its norms or its convolution is hooked, patched or sharded",))


def _digest(function: Any) -> str | None:
    """Of its parameters and statements, whatever their layout, comments and annotations."""
    function = source.undecorated(function)
    try:
        tree = source.definition(function) if inspect.isfunction(function) else None
    except source.UnreadableError:
        tree = None
    if tree is None:
        return None
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    body = tree.body[1:] if ast.get_docstring(tree) else tree.body
    text = "\n".join(map(ast.unparse, (tree.args, *body)))
    # Python's releases differ in the brackets around a tuple that is assigned to.
    text = re.sub(r"^(\s*)\((.*?)\) =", r"\1\2 =", text, flags=re.MULTILINE)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_known(program: Program, forward: str, helpers: dict[str, str]) -> bool:
    if _digest(program.function) != forward:
        return False
    for path, digest in helpers.items():
        function = program.evaluate(path)
        program.guard(f"{path} is {program.constant(function)}")
        is_overridden = program.holds(f"{path.rpartition('.')[2]!r} in self.__dict__")
        if is_overridden or _digest(function) != digest:
            return False
    return True


def _fuse_hash(program: Program) -> None:
    """The stock code that keeps the last tokens in the cache stays."""
    if not _is_known(program, _EMBEDDING_FORWARD, _EMBEDDING_HELPERS):
        return
    if not program.holds("isinstance(self.eos_token_id, int) and self.eos_token_id >= 0"):
        return
    statement, _, found = next(find(program, "torch.cat((HISTORY, TOKENS), -1)"))
    del program.statements[program.statements.index(statement) :]
    arguments = "self", found["HISTORY"], found["TOKENS"], "kwargs.get('seq_idx')"
    _return(program, program.call(look_up, *arguments))
    program.preconditions[program.call(runs, "input_ids.new_empty(0, dtype=torch.float32)")] = UNFIT
    program.note(fused="n-gram hash")


def _return(program: Program, call: str) -> None:
    program.result, program.is_edited = ast.parse(call, mode="eval").body, True


def look_up(module: Any, history: Tensor, tokens: Tensor, seq_idx: Tensor | None) -> Tensor:
    sizes, eos, length = module.ngram_heads_vocab_sizes, module.eos_token_id, module.context_len
    history, offsets = _last(history, length, eos), None
    if seq_idx is not None:
        offsets = _offsets_of(seq_idx.expand_as(tokens))
        rows = _rows_started(offsets, tokens)
        history = torch.where(rows[:, None] < 0, eos, history[rows])
    ids = seamops.ngram_hash(
        tokens if offsets is None else tokens.flatten(),
        module.layer_multipliers,
        sizes.view(length, -1),
        pad_id=eos,
        offsets=offsets,
        history=history,
        boundary_id=eos,
    ).view(*tokens.shape, len(sizes))
    # A checkpoint could place the heads otherwise than one after another.
    ids = ids + (module.ngram_heads_offsets + sizes - sizes.cumsum(0))
    embedding = module.ngram_embedding
    table = embedding.weight
    if table.device == ids.device or table.is_meta:
        return embedding(ids).flatten(-2)
    if _reads_in_place(embedding, ids):
        return seamops.embedding_fetch(table, ids).flatten(-2)
    return embedding(ids.to(table.device)).to(ids.device).flatten(-2)


def _offsets_of(seq_idx: Tensor) -> Tensor:
    """The offsets of the sequences that `seq_idx` marks.

    Counting them would take a host sync, so there are as many as tokens, and most are empty.
    """
    starts = functional.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
    numbers = torch.arange(1, seq_idx.numel() + 2, device=seq_idx.device)
    return torch.searchsorted(starts.flatten().cumsum(0), numbers)


def _rows_started(offsets: Tensor, tokens: Tensor) -> Tensor:
    """For each sequence, the row of `tokens` that it starts, or else -1."""
    first, length = offsets[:-1], tokens.shape[1]
    return torch.where((first % length == 0) & (first < tokens.numel()), first // length, -1)


def _last(states: Tensor, count: int, padding: int) -> Tensor:
    """Along the last axis. A cache that records its past has more than `count`, or fewer."""
    length = states.shape[-1]
    return states if length == count else functional.pad(states, (count - length, 0), value=padding)


def _reads_in_place(embedding: Any, ids: Tensor) -> bool:
    """A table that trains does not, since its whole gradient would be made on the GPU."""
    table = embedding.weight
    is_plain = type(embedding) is nn.Embedding and embedding.max_norm is None
    if not (ids.is_cuda and is_plain and is_untouched(embedding) and is_local(table)):
        return False
    return not (table.requires_grad and torch.is_grad_enabled()) and _is_pinned(table)


def _ask_if_pinned(table: Tensor) -> bool:
    return table.is_pinned()


_is_pinned = torch.compiler.assume_constant_result(_ask_if_pinned)


def _fuse_layer(program: Program) -> None:
    if not _is_known(program, _LAYER_FORWARD, _LAYER_HELPERS):
        return
    for name in _NORMS:
        owner = program.call(stock_class, f"self.{name}")
        for method, digest in _NORM_METHODS.items():
            path = f"getattr({owner}, {method!r}, None)"
            program.guard(f"{path} is {program.constant(program.evaluate(path))}")
            if _digest(program.evaluate(path)) != digest:
                return
    program.statements = []
    _return(program, program.call(ngram_layer, "self", *program.parameters, "kwargs"))
    require_runnable(program)
    program.preconditions[program.call(_has_plain_parts, "self")] = _NOT_PLAIN
    program.note(fused="gate and convolution")
    for name in _NORMS:
        program.note(absorbed=name)


def _has_plain_parts(layer: Any) -> bool:
    conv, norms = layer.conv1d, [getattr(layer, name) for name in _NORMS]
    return (
        all(is_untouched(norm) and is_local(norm.weight) for norm in norms)
        and all(norm.group_size == layer.hidden_size and norm.eps > 0 for norm in norms)
        and layer.norm_query.eps == layer.norm_key.eps
        and conv.bias is None
        and is_local(conv.weight)
        and 1 < conv.weight.shape[-1] <= MOST_TAPS
        and layer.short_conv_state_len == (conv.weight.shape[-1] - 1) * conv.dilation[0]
    )


def ngram_layer(
    layer: Any, hidden: Tensor, tokens: Tensor, cache: Any, mask: Any, keywords: dict[str, Any]
) -> Tensor:
    branches = layer.hc_count, layer.hidden_size
    query_gamma, key_gamma, gamma = (getattr(layer, name).weight.view(branches) for name in _NORMS)
    memory = layer.ple_embedding(tokens, cache, **keywords)
    gated = seamops.engram_gate(
        hidden.unflatten(-1, branches),
        layer.key_proj(memory).unflatten(-1, branches),
        layer.value_proj(memory),
        query_gamma,
        key_gamma,
        eps=layer.norm_key.eps,
        gamma_offset=1.0,
        mask=None if mask is None else mask.bool().expand(hidden.shape[:2]),
    )
    x, gated = (
        each.flatten(-2) for each in normed_and_itself(gated, gamma, layer.norm_conv.eps, 1.0)
    )

    state = None if cache is None else cache.get_conv_state(layer.layer_idx, state_idx=_CONV_STATE)
    seq_idx = keywords.get("seq_idx")
    if state is not None and (seq_idx is not None or state.requires_grad):
        return gated + layer._short_conv(x, cache, **keywords)
    reach, conv = layer.short_conv_state_len, layer.conv1d
    options = conv.weight[:, 0].T, conv.dilation[0], "silu"
    if seq_idx is None:
        state = None if state is None else _last(state, reach, 0).mT.contiguous()
        y = convolve(x, *options, gated, None, state, None, None)
    else:
        offsets = _offsets_of(seq_idx.expand(x.shape[:2]))
        y = convolve(x.flatten(0, 1), *options, gated.flatten(0, 1), offsets, None, None, None)
    if cache is not None:
        cache.update_conv_state(
            x.mT, layer.layer_idx, state_idx=_CONV_STATE, conv_kernel_size=reach
        )
    return y.view(x.shape)


def keep_tables_on_host(model: nn.Module) -> None:
    """Moves each n-gram table of a module that is on a GPU into pinned host memory."""
    modules: Any = model.modules()
    found = [
        module
        for module in modules
        if is_accelerated(module) and method_of(module).kind is EMBEDDING
    ]
    movable = [
        m for m in found if m.layer_multipliers.is_cuda and is_local(m.ngram_embedding.weight)
    ]
    if not found or len(movable) < len(found):
        warnings.warn(
            f"seamops keeps {len(movable)} of {len(found)} n-gram tables in host memory; expected "
            "n-gram layers on a GPU, whose tables are not sharded or offloaded",
            stacklevel=3,
        )
    for module in movable:
        table, device = module.ngram_embedding.weight, module.layer_multipliers.device
        if not table.is_pinned():
            grad, table.grad = table.grad, None
            table.data = mapped_zeros(table.shape, table.dtype, device).copy_(table.detach())
            table.grad = None if grad is None else grad.cpu()


EMBEDDING = Kind("n-gram embedding", (_fuse_hash,))
LAYER = Kind("n-gram layer", (_fuse_layer,))
