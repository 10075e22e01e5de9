"""The plugin's one hook, around the loading of a model.

By then the engine has chosen its kernels, but has compiled and captured nothing. Each part imports
what it needs of vLLM inside its own attempt, so a name that has moved costs only that part.
"""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from seamops_vllm._report import Report, require

_EVERYTHING = "everything"


def wrap_loader() -> None:
    report = Report()
    with report.attempt(_EVERYTHING):
        from vllm.model_executor.model_loader.base_loader import BaseModelLoader

        if not hasattr(BaseModelLoader.load_model, "with_seamops"):
            BaseModelLoader.load_model = _with_seamops(BaseModelLoader.load_model)
            for loader in BaseModelLoader.__subclasses__():
                if "load_model" in vars(loader):
                    loader.load_model = _owning_up(loader.load_model)
    if report.left:
        report.log(Counter())


def _with_seamops(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def load_model(loader: Any, *args: Any, **kwargs: Any) -> Any:
        loader.seamops_has_reported = True
        report = Report()
        finish = None
        with report.attempt(_EVERYTHING):
            finish = _prepare(report, *args, **kwargs)
        model = stock(loader, *args, **kwargs)
        if finish is None:
            report.log(Counter())
        else:
            with report.attempt("the rest"):
                report.log_after_first_step(model)
                finish(model)
        return model

    load_model.with_seamops = True  # type: ignore[attr-defined]
    return load_model


def _owning_up(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a loader that may never call the hooked method, to log that nothing was fused."""

    @functools.wraps(stock)
    def load_model(loader: Any, *args: Any, **kwargs: Any) -> Any:
        model = stock(loader, *args, **kwargs)
        if not hasattr(loader, "seamops_has_reported"):
            report = Report()
            report.left[_EVERYTHING, f"the loader is {type(loader).__name__}"] = 1
            report.log(Counter())
        return model

    return load_model


def _prepare(
    report: Report, vllm_config: Any, model_config: Any, *_: Any, **__: Any
) -> Callable[[Any], None]:
    """Does what must come before the model is built, and returns what must come after."""
    from seamops_vllm import _support

    _support.check_engine(vllm_config, model_config)

    graph_pass = None
    with report.attempt("the seams outside MoE layers"):
        from seamops_vllm import _compiler

        graph_pass = _compiler.add_pass(vllm_config)

    def finish_latent(model: Any) -> None:
        report.left["the seams outside attention", "it is a model with latent attention"] = 1
        with report.attempt("the prologues"):
            require(graph_pass is not None, "vLLM's compiler is off or has a custom pass")
            from seamops_vllm import _latent

            _latent.take_prologues(model, vllm_config)
        if graph_pass is not None:
            _compiler.separate_caches(vllm_config, graph_pass, report)

    def finish(model: Any) -> None:
        if graph_pass is not None:
            with report.attempt("the matmuls' inputs"):
                from seamops_vllm import _linears

                _linears.take_quantizers(model, report)
            with report.attempt("the prologues"):
                from seamops_vllm import _attention

                report.prologues = _attention.take_prologues(model, vllm_config, graph_pass)
            _compiler.separate_caches(vllm_config, graph_pass, report)
        with report.attempt("the MoE layers"):
            from seamops_vllm import _moe

            _moe.take_layers(model, vllm_config, report)

    return finish_latent if _support.is_latent(model_config) else finish
