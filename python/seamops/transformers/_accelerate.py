"""Finds the modules of a model that seamops can replace, and replaces them."""

import warnings

from torch import nn

from seamops.transformers import _attention


def accelerate(model: nn.Module) -> list[str]:
    """Makes a Hugging Face model use seamops' operators, in place.

    Knows Llama, Mistral, Qwen2, Qwen3 and Qwen3-MoE. The weights, `state_dict` and
    `save_pretrained` are unchanged, and the stock code runs wherever a gradient is wanted.

    Returns:
        The names of the modules that now use seamops. A warning says why any module, or the whole
        model, was left as it is.
    """
    replaced: list[str] = []
    left: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        if not _attention.is_known(module):
            continue
        if obstacle := _attention.obstacle(module):
            left.setdefault(obstacle, []).append(name)
        else:
            _attention.replace(module)
            replaced.append(name)
    if replaced:
        _attention.share_steps(model)

    for obstacle, names in left.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(f"seamops left {names[0]}{others} unchanged: {obstacle}", stacklevel=2)
    if not replaced and not left:
        warnings.warn(
            f"seamops does not know {type(model).__name__}, and changed nothing. It knows the "
            f"attention of {', '.join(_attention.ARCHITECTURES)}.",
            stacklevel=2,
        )
    return replaced
