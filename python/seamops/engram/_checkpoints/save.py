"""`save_checkpoint`."""

import contextlib
import json
import os
import secrets
import warnings
from collections import deque
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import nn

from seamops.engram._checkpoints import format2, tensors
from seamops.engram._checkpoints.background import BackgroundSave, raise_unseen_failure
from seamops.engram._checkpoints.folder import Draft, read_manifest
from seamops.engram._checkpoints.names import Names, listed, unwrapped
from seamops.engram._checkpoints.optimizers import NamedOptimizer, Optimizers, merge, separated
from seamops.engram._checkpoints.ranks import Ranks, SideRanks
from seamops.engram._checkpoints.values import Encoder

_MOST_EXTRA_BYTES = 2**23


@overload
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: Any = None,
    keep: int | None = 1,
    background: Literal[True],
) -> BackgroundSave: ...


@overload
def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: Any = None,
    keep: int | None = 1,
    background: bool = False,
) -> BackgroundSave | None: ...


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizers: Optimizers = (),
    *,
    extra: Any = None,
    group: Any = None,
    keep: int | None = 1,
    background: bool = False,
) -> BackgroundSave | None:
    """Saves the model, its tables and the optimisers in `folder`, and changes none of them.

    Every rank of `group`, by default the world, calls it, and all must see the same folder. If it
    fails on one it raises on all, and the earlier saves stay as they were.

    Args:
        extra: anything that pickles, such as the step or a scheduler's state. Rank 0's is kept.
        keep: how many of the folder's saves stay, this one included. None keeps them all.
        background: return once this rank's state is copied to host memory, and write it from a
            thread. The result's `wait` raises any error, and otherwise the next save does.
    """
    ranks, save = Ranks(group), _Save(keep)
    captured = ranks.each(
        lambda: save.capture(folder, unwrapped(model), optimizers, extra, ranks.index, background)
    )
    if any(each["background"] != background for each in captured):
        raise RuntimeError("save_checkpoint: background differs between ranks, expected one value")
    ranks.each(lambda: save.plan(captured, ranks.index, background))
    if not background:
        save.write(ranks)
        return None

    side = SideRanks(group, save.id)
    ranks.each(side.connect)

    def write() -> None:
        with contextlib.closing(side):
            save.write(side)

    return BackgroundSave(write)


class _Save:
    """One rank's side of a save, as steps between which the ranks meet."""

    def __init__(self, keep: int | None) -> None:
        self._keep, self._encoder = keep, Encoder()

    @torch.no_grad()
    def capture(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module,
        optimizers: Optimizers,
        extra: Any,
        rank: int,
        background: bool,
    ) -> dict[str, Any]:
        """Describes this rank's state. What can be refused is refused here, or in `plan`."""
        # The state dicts come first, since they may be collective. FSDP2 also shards its
        # parameters again in this call, and only then are they those that the optimisers hold.
        entries = model.state_dict()
        names, encoder = Names(model), self._encoder
        optimizers = separated(optimizers, "save_checkpoint")
        named = [NamedOptimizer(each, at, model, names) for at, each in enumerate(optimizers)]
        raise_unseen_failure()

        is_whole = isinstance(self._keep, Integral) and not isinstance(self._keep, bool)
        if self._keep is not None and not (is_whole and self._keep >= 1):
            raise RuntimeError(
                f"save_checkpoint: keep is {self._keep!r}, expected at least 1, as an int, or None"
            )
        self._root = Path(folder).absolute()  # the program may change its directory meanwhile
        if rank == 0:
            read_manifest(self._root, "save_checkpoint")  # which refuses someone else's
        extra = encoder.encode(extra if rank == 0 else None, "extra")
        if (size := len(json.dumps(extra))) > _MOST_EXTRA_BYTES:
            raise RuntimeError(f"save_checkpoint: extra has {size} bytes, expected at most 8 MiB")
        if outside := [name for each in named for name in each.outside]:
            warnings.warn(
                f"save_checkpoint: the model does not hold {listed(outside)}, so only the "
                "optimiser's state is saved, and not the weights",
                stacklevel=2,
            )
        return {
            "id": secrets.token_hex(8),
            "background": background,
            "extra": extra,
            "model": {
                name: encoder.encode(entries[key], f"model.{name}")
                for name, key in names.of_keys(entries, "save_checkpoint").items()
            },
            "optimizers": [each.encode(encoder) for each in named],
            "tensors": format2.describe(encoder.tensors),
        }

    @torch.no_grad()
    def plan(self, captured: list[dict[str, Any]], rank: int, snapshot: bool) -> None:
        self.id: str = captured[0]["id"]
        self._state = {
            "model": {
                name: value for each in reversed(captured) for name, value in each["model"].items()
            },
            "optimizers": merge([each["optimizers"] for each in captured]),
            "extra": captured[0]["extra"],
        }
        described = [each["tensors"] for each in captured]
        self._listed, self._jobs = format2.plan(described, rank, self._encoder.tensors)
        self._encoder.tensors.clear()
        if snapshot:
            self._jobs = deque(
                (names, (start, tensors.on_host(data))) for names, (start, data) in self._jobs
            )

    def write(self, ranks: Ranks) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._jobs.clear)  # an error's traceback must not hold the snapshot
            subfolder = self._root / ranks.first(lambda: self._begin(cleanup))
            written = ranks.each(
                lambda: format2.write_data(subfolder, self.id, ranks.index, self._jobs)
            )
            ranks.first(lambda: self._commit(subfolder, written))

    def _begin(self, cleanup: contextlib.ExitStack) -> str:
        self._draft = Draft(self._root, self.id, cleanup)
        return self._draft.name

    def _commit(self, subfolder: Path, written: list[dict[str, list[Any]]]) -> None:
        format2.write_index(subfolder, self.id, self._state, self._listed, written)
        self._draft.commit(self._state["extra"], self._keep and int(self._keep))
