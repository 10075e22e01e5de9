"""Checkpoints through `torch.distributed.checkpoint`, which a crash while saving cannot spoil.

A folder holds `manifest.json` and the subfolder that it names. A save fills a new subfolder, and
only then replaces the manifest.
"""

import contextlib
import importlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seamops.engram._layer import LAYOUT_KEY, expect_same_layout
from seamops.engram._table import EngramTable

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_MOST_MANIFEST_BYTES = 2**24
_SUBFOLDER = re.compile(r"save-(\d+)")

Optimizers = Sequence[torch.optim.Optimizer]


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: Any = None,
) -> None:
    """Saves the model, its tables and the optimisers, in place of any checkpoint in `folder`.

    Every rank of `group`, by default the world, calls it, and all must see the same folder.

    Args:
        extra: anything that JSON holds, such as the step. Rank 0's is kept.
    """
    root = Path(folder)
    text = json.dumps(extra)  # so that it fails before anything is written
    if len(text) > _MOST_MANIFEST_BYTES // 2:
        raise RuntimeError(f"save_checkpoint: extra has {len(text)} bytes, expected at most 8 MiB")
    name = _on_first_rank(lambda: _new_subfolder(root), group)
    with _checkpointing() as dcp:
        dcp.save(_state_of(model, optimizers), checkpoint_id=str(root / name), process_group=group)
    _on_first_rank(
        lambda: _commit(root, {"format_version": FORMAT_VERSION, "data": name, "extra": extra}),
        group,
    )


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    group: Any = None,
) -> Any:
    """Loads in place what `save_checkpoint` saved, on any number of ranks, and returns its `extra`.

    Raises:
        FileNotFoundError: if `folder` has no finished checkpoint.
        RuntimeError: before any weight is changed, if a shape or a hash layout differs.
    """
    manifest = _read_manifest(Path(folder) / _MANIFEST)
    data = Path(folder) / manifest["data"]
    model = _unwrapped(model)
    with _checkpointing() as dcp:
        saved = dcp.FileSystemReader(data).read_metadata().state_dict_metadata
        _expect_same_shapes({"model": model.state_dict()}, saved)
        own = {key: value for key, value in model.state_dict().items() if key.endswith(LAYOUT_KEY)}
        layouts = {key: value.clone() for key, value in own.items()}
        dcp.load({"model": layouts}, checkpoint_id=data, process_group=group)
        for key, layout in layouts.items():
            expect_same_layout(key, layout, own[key])

        state = _state_of(model, optimizers)
        _expect_same_shapes(state, saved)
        with contextlib.ExitStack() as stack:
            for table in model.modules():
                if isinstance(table, EngramTable):
                    stack.enter_context(table._changing())
            dcp.load(state, checkpoint_id=data, process_group=group)
    model.load_state_dict(state["model"])
    for index, optimizer in enumerate(optimizers):
        if _takes_tables(optimizer):
            optimizer.load_state_dict(state[f"optimizer{index}"])
        else:
            _state_dicts().set_optimizer_state_dict(model, optimizer, state[f"optimizer{index}"])
    return manifest.get("extra")


@contextlib.contextmanager
def _checkpointing() -> Iterator[Any]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninit")
        yield importlib.import_module("torch.distributed.checkpoint")


def _state_dicts() -> Any:
    return importlib.import_module("torch.distributed.checkpoint.state_dict")


def _takes_tables(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer, "tables")


def _unwrapped(model: Any) -> nn.Module:
    """So that names are the same with and without DDP or the compiler."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def _state_of(model: nn.Module, optimizers: Optimizers) -> dict[str, Any]:
    model = _unwrapped(model)
    state = {"model": model.state_dict()}
    for index, optimizer in enumerate(optimizers):
        state[f"optimizer{index}"] = (
            optimizer.state_dict()
            if _takes_tables(optimizer)
            else _state_dicts().get_optimizer_state_dict(model, optimizer)
        )
    return state


def _expect_same_shapes(
    state: Mapping[Any, Any], saved: Mapping[str, Any], prefix: str = ""
) -> None:
    for name, value in state.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            _expect_same_shapes(value, saved, key + ".")
        elif isinstance(value, Tensor):
            if key not in saved:
                raise RuntimeError(f"load_checkpoint: the checkpoint has no {key}")
            shape, dtype = list(saved[key].size), saved[key].properties.dtype
            if shape != list(value.shape):
                raise RuntimeError(
                    f"load_checkpoint: {key} has shape {shape}, expected {list(value.shape)}"
                )
            if dtype != value.dtype and 1 in (dtype.itemsize, value.element_size()):
                raise RuntimeError(
                    f"load_checkpoint: {key} has dtype {dtype}, expected {value.dtype}"
                )


def _on_first_rank(action: Callable[[], Any], group: Any) -> Any:
    """Every rank gets the result, or the error."""
    if not dist.is_initialized():
        return action()
    outcome: list[Any] = [None]
    if dist.get_rank(group) == 0:
        try:
            outcome = [action()]
        except OSError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, group=group, group_src=0)
    if isinstance(outcome[0], OSError):
        raise outcome[0]
    return outcome[0]


def _subfolders(root: Path) -> dict[int, Path]:
    return {
        int(match[1]): path for path in root.iterdir() if (match := _SUBFOLDER.fullmatch(path.name))
    }


def _new_subfolder(root: Path) -> str:
    root.mkdir(parents=True, exist_ok=True)
    name = f"save-{max(_subfolders(root), default=0) + 1}"
    (root / name).mkdir()
    return name


def _commit(root: Path, manifest: dict[str, Any]) -> None:
    draft = root / manifest["data"] / _MANIFEST
    draft.write_text(json.dumps(manifest) + "\n", encoding="utf-8")
    _flush(draft, draft.parent)
    draft.replace(root / _MANIFEST)
    _flush(root)
    for path in _subfolders(root).values():
        if path.name != manifest["data"]:
            shutil.rmtree(path)


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise FileNotFoundError(f"load_checkpoint: {path.parent} has no finished checkpoint")
    if path.stat().st_size > _MOST_MANIFEST_BYTES:
        raise RuntimeError(f"load_checkpoint: {path} is larger than 16 MiB")
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
        is_valid = version != FORMAT_VERSION or _SUBFOLDER.fullmatch(manifest["data"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise RuntimeError(f"load_checkpoint: {path} is damaged: {error!r}") from error
    if version != FORMAT_VERSION:
        raise RuntimeError(
            f"load_checkpoint: {path} has format {version!r}, and this release "
            f"reads {FORMAT_VERSION}"
        )
    if not is_valid or not (path.parent / manifest["data"]).is_dir():
        raise RuntimeError(
            f"load_checkpoint: {path} names {manifest['data']!r}, which is not a save here"
        )
    return manifest
