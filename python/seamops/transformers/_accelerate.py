"""Puts seamops into the modules of a model, and takes it out again."""

import inspect
import warnings
from typing import Any

from torch import nn

from seamops.transformers import (
    _classes,
    _experts,
    _kinds,
    _layers,
    _loss,
    _ngrams,
    _projections,
    _rope,
    _state,
)
from seamops.transformers._patches import has_patched_forward
from seamops.transformers._rewriting.methods import Kind, warning
from seamops.transformers._rewriting.program import Account
from seamops.transformers._rewriting.source import UnreadableError
from seamops.transformers._step import chains_layers, start_step

_PATCHED = warning("something else has replaced its forward method")
_NOT_MERGED = "its projections are replaced, sharded or offloaded, and so were not merged"


def accelerate(
    model: nn.Module,
    *,
    merge_projections: bool = False,
    fused_loss: bool = False,
    host_tables: bool = False,
) -> list[str]:
    """Makes a Hugging Face model use seamops' operators, forward and backward, in place.

    It fuses the norms and residual adds, attention's prologue, the activations, the routers, the
    experts and the loss, wherever it recognises their code. The weights, `state_dict` and
    `save_pretrained` are unchanged. `usage` tells what ran, and `restore` undoes it.

    Args:
        merge_projections: in calls with a cache, Q, K and V are one matmul, and gate and up
            another. Their weights move side by side, with no second copy.
        fused_loss: a call with labels gives the loss without ever holding all the logits, and
            returns no logits.
        host_tables: n-gram tables move to pinned host memory, where the GPU reads them in place.

    Returns:
        The names of the modules that now use seamops. A warning says where something else was in
        the way, or that nothing was recognised.
    """
    if not isinstance(model, nn.Module):
        raise RuntimeError(
            f"accelerate: model has type {type(model).__name__}, expected a loaded model, "
            "such as a pipeline's `.model`"
        )
    modules = dict(model.named_modules())
    accounts: dict[str, Account] = {}
    for kind in _kinds.KINDS:
        for name, module in modules.items():
            if _kinds.kind_of(module) is kind:
                accounts[name] = _rewrite(module, kind, merge_projections)
    accounts |= _experts.choose(model)
    if host_tables:
        _ngrams.keep_tables_on_host(model)
    for name, module in modules.items():
        if _loss.has_stock_loss(module):
            module.loss_function = _loss.CausalLoss(module)
        if _loss.loss_of(module):
            accounts[name] = _rewrite(module, _loss.KIND) if fused_loss else _keep_logits(module)
        if _is_decoder(module) and start_step not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(start_step, with_kwargs=True)
            chains_layers(module)  # now, since a compiler could not find these out
            _rope.note_layout(module)

    accounts = {name: accounts[name] for name in modules if name in accounts}
    changed = [name for name, each in accounts.items() if name and each.fused]
    _warn(accounts)
    if fused_loss and not any(map(_loss.loss_of, modules.values())):
        warnings.warn(f"seamops found no loss to fuse in {type(model).__name__}", stacklevel=2)
    if not any(account.fused or account.warnings for account in accounts.values()):
        message = f"seamops does not know {type(model).__name__}, and changed nothing."
        warnings.warn(message, stacklevel=2)
    elif (
        not changed
        and _loss.loss_of(model)
        and not any(each.warnings for each in accounts.values())
    ):
        message = f"seamops does not know {type(model).__name__}'s layers, and fused only its loss."
        warnings.warn(message, stacklevel=2)
    return changed


def restore(model: nn.Module) -> None:
    """Undoes `accelerate`, so that the model runs its stock code again."""
    _experts.unchoose(model)
    for module in model.modules():
        if _state.is_accelerated(module):
            _projections.set_apart(module)
            _classes.take_off(module)
        elif vars(module).get(_state.ATTRIBUTE, _state.State()).is_on:
            vars(module).pop(_state.ATTRIBUTE, None)
        if _loss.loss_of(module):
            del module._loss_function
        for key, hook in list(module._forward_pre_hooks.items()):
            if hook is start_step:
                del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


def review(module: Any, kind: Kind) -> tuple[Account, Any]:
    """What seamops would fuse in the module as it is now, and the class that it would give it."""
    if has_patched_forward(module):
        return _PATCHED, None
    try:
        fused = _classes.subclass(type(module), kind)
    except UnreadableError as error:
        return Account(stock=(str(error),)), None
    method = fused._seamops_method
    is_patched = fused._seamops_stock.forward is not method.stock
    return method.patched if is_patched else method.prepare(module), fused


def _rewrite(module: Any, kind: Kind, merge_projections: bool = False) -> Account:
    account, fused = review(module, kind)
    # A layer with nothing to fuse may still have to pass the Step on.
    passes = kind is _layers.KIND and any(_layers.step_taken_by(module, n) for n in module._modules)
    if fused is None or not (account.fused or passes):
        return account
    _classes.put_on(module, fused)
    merges = merge_projections and _projections.has_group(module)
    module._seamops.merges_projections = merges and _projections.lay_side_by_side(module)
    if merges and not module._seamops.merges_projections:
        account = account._replace(warnings=(*account.warnings, _NOT_MERGED))
    elif merges:
        review(module, kind)
    return account


def _keep_logits(model: Any) -> Account:
    if _state.is_accelerated(model):
        _classes.take_off(model)
    return _loss.FUSED


def _is_decoder(module: Any) -> bool:
    layers = module._modules.get("layers")
    if not isinstance(layers, nn.ModuleList):
        return False
    if not inspect.getfullargspec(inspect.unwrap(type(module).forward)).varkw:
        return False
    kinds = (_classes.method_of(m).kind.name for m in layers.modules() if _state.is_accelerated(m))
    return not {"attention", "layer"}.isdisjoint(kinds)


def _warn(accounts: dict[str, Account]) -> None:
    for reason in dict.fromkeys(each for account in accounts.values() for each in account.warnings):
        first, *others = (name for name, account in accounts.items() if reason in account.warnings)
        more = f" and {len(others)} more" if others else ""
        left = "partly unchanged" if accounts[first].fused else "unchanged"
        warnings.warn(f"seamops left {first or 'the model'}{more} {left}: {reason}", stacklevel=3)
