"""`load_checkpoint`."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seamops.engram._checkpoints import format1, format2, values
from seamops.engram._checkpoints.background import await_latest
from seamops.engram._checkpoints.folder import (
    FORMAT_1,
    MANIFEST,
    Entry,
    read_manifest,
    reading,
    unlisted,
)
from seamops.engram._checkpoints.names import Names, listed, unwrapped
from seamops.engram._checkpoints.optimizers import (
    NamedOptimizer,
    OptimizerLoader,
    Optimizers,
    separated,
)
from seamops.engram._checkpoints.ranks import Ranks
from seamops.engram._checkpoints.targets import Targets, expect_match
from seamops.engram._checkpoints.tensors import has_parts
from seamops.engram._layer import LAYOUT_KEY, expect_same_layout
from seamops.engram._table import EngramTable

# The names of the model's entries that a rank loads, and the optimisers' members.
_Used = tuple[set[str], set[tuple[int, str]]]


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    group: Any = None,
) -> Any:
    """Loads in place what `save_checkpoint` saved, on any number of ranks, and returns its `extra`.

    Args:
        folder: gives its latest save. For an earlier one, pass its path from `list_checkpoints`.

    Raises:
        FileNotFoundError: if `folder` has no finished checkpoint.
        RuntimeError: on every rank and before anything is changed, if the checkpoint is damaged,
            lacks a weight, or has another shape or hash layout.
    """
    ranks, load = Ranks(group), _Load(unwrapped(model), separated(optimizers, "load_checkpoint"))
    await_latest()
    with contextlib.ExitStack() as lock:

        def find() -> tuple[str, Entry]:
            lock.enter_context(reading(Path(folder)))
            return _find(Path(folder))

        within, entry = ranks.first(find)
        used = ranks.each(lambda: load.match(Path(folder) / within, entry))
        ranks.each(lambda: load.check(used))
        for step in load.steps():
            ranks.each(functools.partial(_past_the_checks, step))
    return load.extra


def _find(folder: Path) -> tuple[str, Entry]:
    """The save's path from `folder`, which may be the save itself, and its entry."""
    if saves := read_manifest(folder, "load_checkpoint"):
        if not (folder / (name := saves[-1]["name"])).is_dir():
            raise RuntimeError(
                f"load_checkpoint: {folder / MANIFEST} names {name!r}, which is not a save here"
            )
        return name, saves[-1]
    # An index is written after all the data, so a save that has one is whole.
    if len(indexes := list(folder.glob(f"*.{format2.INDEX}"))) == 1:
        save_id, _, rest = indexes[0].name.partition(".")
        if rest == format2.INDEX:
            return ".", {"id": save_id}
    if (folder / ".metadata").exists():
        for save in read_manifest(folder.absolute().parent, "load_checkpoint"):
            if save["name"] == folder.absolute().name:
                return ".", save
    problem = unlisted(folder) or f"{folder} has no finished checkpoint"
    raise FileNotFoundError(f"load_checkpoint: {problem}")


@contextlib.contextmanager
def _for_training(optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
    """Turns inference mode off, since an optimiser could not step state that was made in it.

    It stays on if their state was made in it already, as that can be written only there.
    """
    members = (own for each in optimizers for own in each.state.values() if isinstance(own, dict))
    state = (value for own in members for value in own.values())
    stays = any(isinstance(value, Tensor) and value.is_inference() for value in state)
    with torch.inference_mode(stays and torch.is_inference_mode_enabled()), torch.no_grad():
        yield


def _past_the_checks(step: Callable[[], Any]) -> None:
    try:
        step()
    except Exception as error:
        raise RuntimeError(
            f"load_checkpoint: failed after its checks, so the state is partly loaded: {error!r}"
        ) from error


class _Load:
    """One rank's side of a load, as steps between which the ranks meet."""

    def __init__(self, model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> None:
        self._model, self._optimizers, self._targets = model, optimizers, Targets()
        self._unsaved: list[str] = []

    @torch.no_grad()
    def match(self, subfolder: Path, entry: Entry) -> _Used:
        """Finds what each tensor will get, and reads everything that needs new memory."""
        self._entries = self._model.state_dict()  # before the names, as in a save
        names = Names(self._model)
        keys = names.of_keys(self._entries, "load_checkpoint")
        named = [
            NamedOptimizer(each, place, self._model, names)
            for place, each in enumerate(self._optimizers)
        ]
        if entry["id"] == FORMAT_1:
            own = {name: self._entries[key] for name, key in keys.items()}
            tables = [each.names for each in named if each.takes_tables]
            saved = format1.read(subfolder, entry["extra"], own, tables)
            self._unsaved = [n for n in _on_tables(self._model, names) if n not in saved["model"]]
            keys = {name: key for name, key in keys.items() if name not in self._unsaved}
        else:
            saved = format2.read(subfolder, entry["id"])

        self._saved = saved["model"]
        if missing := [f"model.{name}" for name in keys if name not in self._saved]:
            raise RuntimeError(f"load_checkpoint: the checkpoint has no {listed(missing)}")
        for name, key in keys.items():
            self._entries[key] = self._entry(name, self._entries[key])
        for name, key in keys.items():
            if _last_word(name) == LAYOUT_KEY:
                expect_same_layout(name, values.restore(self._saved[name]), self._entries[key])

        self._loader = OptimizerLoader(saved, self._targets)
        with _for_training(self._optimizers):
            self._finishers = [self._loader.prepare(each) for each in named]
            self.extra = values.restore(saved["extra"])
        return set(keys), self._loader.used

    @torch.no_grad()
    def check(self, used: list[_Used]) -> None:
        """Warns here, so that a program that makes errors of warnings has nothing changed."""
        self._targets.check()
        entries = set().union(*(names for names, _ in used))
        left = [listed(names)] if (names := [n for n in self._saved if n not in entries]) else []
        if self._optimizers:
            left += self._loader.left(set().union(*(members for _, members in used)))
        problems = [f"nothing here takes the saved {'; '.join(left)}"] if left else []
        problems += [f"the checkpoint has no model.{n}, left unchanged here" for n in self._unsaved]
        for problem in problems + self._loader.warnings:
            warnings.warn(f"load_checkpoint: {problem}", stacklevel=2)

    def steps(self) -> list[Callable[[], Any]]:
        """Each may be collective, so a rank starts one only if all finished the one before."""
        return [self._fill, self._finish_model, self._finish_optimizers]

    def _entry(self, name: str, own: Any) -> Any:
        saved, label = self._saved[name], f"model.{name}"
        # Extra state may change its shape, and may be a tensor that the module does not own.
        if _last_word(name) == "_extra_state" or not isinstance(own, Tensor):
            return values.restore(saved, own)
        if has_parts(own) and not isinstance(saved, values.StoredObject):
            self._targets.add(label, saved, own)
            return own
        restored = values.restore(saved)
        expect_match(label, restored, own)
        return restored

    def _fill(self) -> None:
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for table in self._model.modules():
                if isinstance(table, EngramTable):
                    stack.enter_context(table._changing())
            self._targets.fill()

    def _finish_model(self) -> None:
        """For extra state and hooks, and for entries that are copies of what the model holds."""
        if type(self._model).load_state_dict is not nn.Module.load_state_dict:
            self._model.load_state_dict(self._entries)  # which may take no other argument
            return
        # A hook may leave entries out of the state dict, as of frozen layers, or add its own.
        result = self._model.load_state_dict(self._entries, strict=False)
        if result.missing_keys and result.unexpected_keys:
            raise RuntimeError(
                f"the model's load_state_dict wants {listed(result.missing_keys)}, and not the "
                f"{listed(result.unexpected_keys)} of its state_dict"
            )

    def _finish_optimizers(self) -> None:
        with _for_training(self._optimizers):
            for finish in self._finishers:
                finish()


def _on_tables(model: nn.Module, names: Names) -> list[str]:
    """The parameters that subclasses of tables hold themselves, which format 1 left out."""
    tables = [module for module in model.modules() if isinstance(module, EngramTable)]
    return [name for table in tables for own in table.parameters(False) for name in names.of(own)]


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]
