"""The experts implementation "seamops": route, dispatch, PyTorch's grouped matmul, combine."""

import copy
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations import moe

import seamops
from seamops._dtypes import ACTIVATION_TYPES
from seamops.transformers import _activations
from seamops.transformers._rewriting.methods import Method, warning
from seamops.transformers._rewriting.program import Account
from seamops.transformers._state import ATTRIBUTE, record
from seamops.transformers._support import UNFIT, runs

NAME = "seamops"
_BEFORE = "_experts_implementation_before_seamops"  # on each module of experts, for `restore`

_GROUPED = Account(fused=("route, dispatch and combine",))
_EVERY_EXPERT = Account(fused=("combine",))
_ACTIVATION = Account(fused=("activation",))
_FEW_CHOICES = Account(stock=("batched_mm avoids the grouped matmul's host sync",))
_OWN_NORM = Account(stock=("its experts have a norm of their own",))
_OWN_ACTIVATION = Account(stock=("its activation is one kernel already, or is not recognised",))

# Up to so many tokens, a GPU's matmul takes about as long as reading its weight.
_MEMORY_BOUND_TOKENS = {torch.bfloat16: 128, torch.float16: 128, torch.float32: 32}


def forward(experts: Any, hidden_states: Tensor, expert_ids: Tensor, scores: Tensor) -> Tensor:
    if hidden_states.dtype == torch.float64:  # which only the experts' own loop takes
        record(experts, UNFIT)
        return type(experts).forward.__wrapped__(experts, hidden_states, expert_ids, scores)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    is_fused = not has_norm and runs(hidden_states)
    down_proj = experts.down_proj
    if _grouped_matmul_syncs(down_proj):
        without_sync = _choose_without_sync(experts, hidden_states, expert_ids.numel(), is_fused)
        if without_sync is not None:
            record(experts, _EVERY_EXPERT if without_sync is _run_every_expert else _FEW_CHOICES)
            return without_sync(experts, hidden_states, expert_ids, scores)
    if not is_fused:
        record(experts, _OWN_NORM if has_norm else UNFIT)
        return moe.grouped_mm_experts_forward(experts, hidden_states, expert_ids, scores)

    record(experts, _GROUPED)
    routing = seamops.moe_route(expert_ids, experts.num_experts)
    ends = routing.offsets[1:]

    def project(rows: Tensor, weight: Tensor) -> Tensor:
        # Rows past the last expert's are left unwritten, and nothing reads them.
        return moe._grouped_linear(rows, weight, ends, is_transposed=experts.is_transposed)

    rows = project(seamops.moe_dispatch(hidden_states, routing), _first_weight(experts))
    rows = project(_activate(experts, rows, routing.row_expert), down_proj)
    combined = seamops.moe_combine(rows, routing.token_table, scores)
    return _add_bias(experts, combined, expert_ids, scores).to(hidden_states.dtype)


def _first_weight(experts: Any) -> Tensor:
    return experts.gate_up_proj if experts.has_gate else experts.up_proj


_gates: dict[Any, Method] = {}


def _gate_of(experts: Any) -> Method | None:
    """The experts' `_apply_gate`, rewritten.

    It is cached by function and not by class, since adapters give experts a new class for each
    call.
    """
    function = type(experts)._apply_gate
    if function not in _gates and not torch.compiler.is_compiling():
        _gates[function] = Method(type(experts), _activations.EXPERTS_GATE)
    return None if "_apply_gate" in experts.__dict__ else _gates.get(function)


def _activate(experts: Any, rows: Tensor, row_expert: Tensor | None) -> Tensor:
    options: dict[str, Any] = {}
    if experts.has_bias:
        bias = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        options = {"bias": bias, "row_expert": row_expert}
    account = _OWN_ACTIVATION
    if not experts.has_gate:
        if _activations.activation_of(experts.act_fn) == "relu2":
            record(experts, _ACTIVATION)
            return seamops.gated_activation(rows, activation="relu2", split=None, **options)
    elif gate := _gate_of(experts):
        account, has_run, result = gate.run(experts, options, (rows,), {})
        if has_run:
            record(experts, account)
            return result
    record(experts, account if account.warnings else _OWN_ACTIVATION)
    if options and row_expert is not None:
        # An unwritten row may hold anything, which must not reach the bias's gradient.
        biased = rows + options["bias"][row_expert].to(rows.dtype)
        rows = biased.masked_fill((row_expert < 0)[:, None], 0)
    return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)


def _add_bias(experts: Any, combined: Tensor, expert_ids: Tensor, scores: Tensor) -> Tensor:
    """Adds the down projection's biases after the combine, as `scores @ biases` for each token."""
    if not experts.has_bias:
        return combined
    # The last column takes the choices of other ranks' experts.
    shares = combined.new_zeros(combined.shape[0], experts.num_experts + 1)
    shares = shares.scatter_add(1, expert_ids.long(), scores.to(combined.dtype))
    return torch.addmm(combined, shares[:, :-1], experts.down_proj_bias.to(combined.dtype))


def _grouped_matmul_syncs(weight: Tensor) -> bool:
    """On a GPU it is a loop on the host, except in bf16 on sm_90 and sm_100."""
    if not weight.is_cuda:
        return False
    if weight.dtype != torch.bfloat16 or torch.version.hip is not None:
        return True
    return torch.cuda.get_device_capability(weight.device)[0] not in (9, 10)


def _choose_without_sync(
    experts: Any, hidden_states: Tensor, choices: int, is_fused: bool
) -> Callable[..., Tensor] | None:
    """An implementation with no host sync, for a decoding step or a graph that is being captured.
    Many tokens get None: for them the grouped matmul is worth its sync. The choice does not depend
    on whether a gradient is wanted, so neither do the result's bits."""
    weight, count = experts.down_proj, experts.num_experts
    # `batched_mm` reads, writes and reads again a copy of the weights for each choice.
    run_all = is_fused and 3 * choices > count
    is_small = choices <= count or (
        run_all and hidden_states.shape[0] <= _MEMORY_BOUND_TOKENS.get(weight.dtype, 0)
    )
    is_capturing = not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    if is_capturing or is_small:
        return _run_every_expert if run_all else moe.batched_mm_experts_forward
    return None


def _run_every_expert(
    experts: Any, hidden_states: Tensor, expert_ids: Tensor, scores: Tensor
) -> Tensor:
    """Gives every token to every expert, and combines the chosen rows. That needs no host sync,
    and reads each weight once."""
    count, tokens = experts.num_experts, hidden_states.shape[0]

    def project(rows: Tensor, weight: Tensor) -> Tensor:
        matrices = weight if experts.is_transposed else weight.mT
        return torch.bmm(rows.to(weight.dtype).expand(count, -1, -1), matrices).flatten(0, 1)

    row_expert = None
    if experts.has_bias:
        row_expert = torch.arange(count * tokens, device=expert_ids.device) // tokens
    rows = _activate(experts, project(hidden_states, _first_weight(experts)), row_expert)
    rows = project(rows.unflatten(0, (count, tokens)), experts.down_proj)
    table = expert_ids * tokens + torch.arange(tokens, device=expert_ids.device)[:, None]
    table = table.masked_fill(expert_ids == count, -1)  # another rank's expert
    combined = seamops.moe_combine(rows, table, scores)
    return _add_bias(experts, combined, expert_ids, scores).to(hidden_states.dtype)


def is_experts(module: nn.Module) -> bool:
    """Whether it follows its config's choice of implementation, as quantised experts do too."""
    return {"config", "has_gate"} <= vars(module).keys()


def review(experts: Any) -> Account:
    """What a call would fuse."""
    if obstacle := _obstacle(experts):
        return warning(obstacle)
    if experts.config._experts_implementation != NAME:
        return Account(stock=(f"its implementation is {experts.config._experts_implementation}",))
    return _OWN_NORM if getattr(experts, "has_post_expert_norm", False) else _GROUPED


def _obstacle(experts: Any) -> str | None:
    forward = type(experts).forward
    held = inspect.getclosurevars(forward).nonlocals if inspect.isfunction(forward) else {}
    if not any(value is moe.ALL_EXPERTS_FUNCTIONS for value in held.values()):
        return f"its experts are quantised or replaced ({type(experts).__name__})"
    for weight in experts.parameters():
        if type(weight).__name__ not in ("Parameter", "DTensor") or weight.element_size() == 1:
            return "its experts are quantised"
        if weight.dtype not in ACTIVATION_TYPES:
            return f"its experts are in {weight.dtype}"
        if weight.dim() == 3 and weight.shape[-1] * weight.element_size() % 16:
            return "PyTorch's grouped matmul needs rows that are a multiple of 16 bytes"
    return None


def choose(model: nn.Module) -> dict[str, Account]:
    """Sets the experts' implementation to seamops, for all of the model's experts or for none.

    The choice is a setting of the config, so a config that another model shares is copied first.
    """
    experts: dict[str, Any] = {n: each for n, each in model.named_modules() if is_experts(each)}
    if obstacle := next(filter(None, map(_obstacle, experts.values())), None):
        return dict.fromkeys(experts, warning(obstacle))
    others = [each for each in experts.values() if each.config._experts_implementation != NAME]
    if others and _is_shared(model, [module.config for module in others]):
        _copy_configs(model, others)
    for module in others:
        setattr(module, _BEFORE, module.config._experts_implementation)
    for module in others:
        module.config._experts_implementation = NAME
    for module in experts.values():
        if module.has_gate and (gate := _gate_of(module)):
            gate.prepare(module)  # now, since a compiler could not
    return {name: review(module) for name, module in experts.items()}


def unchoose(model: nn.Module) -> None:
    experts: list[Any] = list(filter(is_experts, model.modules()))
    chosen = [each for each in experts if each.config._experts_implementation == NAME]
    if chosen and _is_shared(model, [module.config for module in chosen]):
        _copy_configs(model, chosen)
    for module in chosen:
        module.config._experts_implementation = getattr(module, _BEFORE, "grouped_mm")
    for module in experts:
        vars(module).pop(_BEFORE, None)
        vars(module).pop(ATTRIBUTE, None)


def _is_shared(model: nn.Module, configs: list[Any]) -> bool:
    """Whether a module outside `model` uses one of these configs.

    Only then are they copied, since the caller may hold a config and go on changing it.
    """
    own, wanted = set(map(id, model.modules())), set(map(id, configs))
    gc.collect()
    return any(
        issubclass(type(other), nn.Module)
        and id(vars(other).get("config")) in wanted
        and id(other) not in own
        for other in gc.get_objects()
    )


def _copy_configs(model: nn.Module, experts: list[Any]) -> None:
    # A part of a model has to go on following the config of the model around it.
    has_head = any(
        isinstance(module, PreTrainedModel) and module.base_model is not module
        for module in model.modules()
    )
    copies: dict[int, Any] = {}
    for module in model.modules() if has_head else experts:
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            module.config = copy.deepcopy(config, copies)


moe.ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
