"""Random training runs of an `EngramTable`, beside `nn.Embedding` with PyTorch's optimisers.

Every rank draws the same actions and runs the plain model. The table lives on a group that starts
at rank 0, and moves to another whenever the run restarts.
"""

import contextlib
import copy
import json
import os
import random
import shutil
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoints.common import assert_same, files_of, flip_bit
from torch import nn
from torch.testing import assert_close

import seamops
from seamops import EngramTable, engram
from support import normal

# A large eps keeps a gradient near zero from magnifying rounding errors.
DAMPED = {"lr": 0.05, "eps": 1e-2}
# A row of one element makes row-wise Adagrad PyTorch's Adagrad.
SPARSE = [
    (seamops.optim.SGD, torch.optim.SGD, {"lr": 0.05}, 4),
    (seamops.optim.SparseAdam, torch.optim.SparseAdam, DAMPED, 4),
    (seamops.optim.RowWiseAdagrad, torch.optim.Adagrad, DAMPED, 1),
]
DENSE = [(torch.optim.AdamW, DAMPED), (torch.optim.SGD, {"lr": 0.02, "momentum": 0.5})]
WEIGHTS = {
    "backward": 5,
    "accumulate": 2,
    "freeze": 2,
    "step": 6,
    "zero_grad": 1,
    "save": 3,
    "crash": 1,
    "damage": 2,
    "load": 2,
    "reshard": 1,
}
ACTIONS_IN_A_RUN = 30


class Net(nn.Module):
    def __init__(self, table, dim, device):
        super().__init__()
        self.table, self.head, self.spare = table, nn.Linear(dim, 3), nn.Linear(1, 1)
        for place, weight in enumerate([*self.head.parameters(), *self.spare.parameters()]):
            weight.data = normal(weight.shape, torch.float32, device, place) / 2

    def forward(self, ids):
        ids = ids.to(self.head.weight.device)
        if isinstance(self.table, EngramTable):
            return self.head(self.table(ids)[ids >= 0]).sin().mean()
        return self.head(self.table(ids[ids >= 0])).sin().mean()


class Run:
    """`groups` has each process group that the table may live on, and its number of ranks."""

    def __init__(self, seed, folder, groups, device):
        self.random, self.folder = random.Random(seed), folder
        self.groups, self.device = groups, device
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.rows = self.random.choice([2, 7, 40])
        *self.sparse, self.options, self.dim = self.random.choice(SPARSE)
        self.dense = self.random.choice(DENSE)
        self.kept, self.saved, self.damaged = (
            [],
            [],
            set(),
        )  # the first and last by place in `saved`
        self.restart()

    def restart(self):
        """As a new process would, on any group."""
        self.group, count = self.random.choice(self.groups)
        storage, rows = self.random.choice(["device", "host"]), (self.rows, self.dim)
        first, (dense, options) = normal(rows, torch.float32, "cpu"), self.dense
        plain = Net(nn.Embedding.from_pretrained(first, False, sparse=True), self.dim, "cpu")
        self.sides = [(plain, self.sparse[1](plain.table.parameters(), **self.options))]
        if self.rank < count:
            table = EngramTable(*rows, device=self.device, storage=storage, group=self.group)
            table.write(first)
            self.sides.append(
                (Net(table, self.dim, self.device), self.sparse[0](table, **self.options))
            )
        self.sides = [
            (net, [sparse, dense([*net.head.parameters(), *net.spare.parameters()], **options)])
            for net, sparse in self.sides
        ]
        self.plain, self.ours = self.sides[0], self.sides[1] if self.rank < count else None

    def backward(self):
        count = self.random.randrange(8)
        ids = [self.random.randrange(-(place > 0), self.rows) for place in range(count + 1)]
        losses = [net(torch.tensor(ids)) for net, _ in self.sides]
        assert len({loss.requires_grad for loss in losses}) == 1
        for loss in losses:
            if loss.requires_grad:
                loss.backward()

    def accumulate(self):
        for _ in range(self.random.randrange(2, 7)):
            self.backward()

    def freeze(self):
        name, trains = self.random.choice(["", "table", "head"]), self.random.random() < 0.6
        for net, _ in self.sides:
            net.get_submodule(name).requires_grad_(trains)

    def step(self):
        clears = self.random.random() < 0.8
        for _, optimisers in self.sides:
            for optimiser in optimisers:
                optimiser.step()
                if clears:
                    optimiser.zero_grad()

    def zero_grad(self):
        for _, optimisers in self.sides:
            for optimiser in optimisers:
                optimiser.zero_grad()

    def save(self):
        keep, background = self.random.choice([1, 2, 3]), self.random.random() < 0.4
        net, optimisers = self.plain
        self.saved.append(copy.deepcopy([each.state_dict() for each in (net, *optimisers)]))
        self.kept = [*self.kept, len(self.saved) - 1][-keep:]
        options = {"extra": {0: self.kept[-1]}, "keep": keep, "background": background}
        pending = self.ours and engram.save_checkpoint(
            self.folder, *self.ours, group=self.group, **options
        )
        if background:
            self.backward()
            self.step()
        if pending:
            pending.wait()
        self.meet()
        assert len(list(self.folder.glob("save-*"))) == len(self.kept)
        self.meet()

    def crash(self):
        """The disk is put back as it was at one of a save's flushes."""
        flush, flushes, earlier = self.random.randrange(5), [], self.kept
        image, listed = self.folder.with_suffix(".crash"), self.listed()

        def fsync(_):
            if self.rank == 0 and len(flushes) == flush:
                shutil.copytree(self.folder, image)
            flushes.append(None)

        with mock.patch("os.fsync", fsync):
            self.save()
        self.on_disk(lambda: (shutil.rmtree(self.folder), image.rename(self.folder)))
        if self.listed() == listed:
            self.kept = earlier
        self.restart()
        self.load(-1)

    def damage(self):
        if not self.kept:
            return
        place, fraction = self.random.randrange(len(self.kept)), self.random.random()
        subfolder = self.listed()[place]
        manifest = self.folder / "manifest.json"
        path = self.random.choice([manifest, *sorted(subfolder.iterdir())])
        whole, cuts, bit = path.read_bytes(), self.random.random() < 0.3, self.random.randrange(8)
        position = int(fraction * (len(whole) - 1))
        if not whole:
            return
        self.on_disk(
            lambda: path.write_bytes(whole[:position]) if cuts else flip_bit(path, position, bit)
        )
        with contextlib.suppress(ValueError):  # a flip may only turn 1e-08 into 1E-08
            if path.suffix == ".json" and json.loads(path.read_bytes()) == json.loads(whole):
                return
        if path != manifest:
            self.damaged.add(self.kept[place])
            self.load(place)
            return
        files = files_of(self.folder)
        for call in (engram.load_checkpoint, engram.save_checkpoint) if self.ours else ():
            with self.changing_nothing(), pytest.raises(RuntimeError, match=r"manifest\.json"):
                call(self.folder, *self.ours, group=self.group)
        assert files_of(self.folder) == files
        self.on_disk(lambda: path.write_bytes(whole))

    def load(self, place=None):
        if not self.kept:
            if self.ours:
                with self.changing_nothing(), pytest.raises(FileNotFoundError):
                    engram.load_checkpoint(self.folder, *self.ours, group=self.group)
            return
        place = self.random.randrange(len(self.kept)) if place is None else place
        number, path = self.kept[place], self.listed()[place]
        path = self.folder if number == self.kept[-1] else path
        if number in self.damaged:
            if self.ours:
                with self.changing_nothing(), pytest.raises(RuntimeError, match="load_checkpoint"):
                    engram.load_checkpoint(path, *self.ours, group=self.group)
            return
        if self.ours:
            assert engram.load_checkpoint(path, *self.ours, group=self.group) == {0: number}
        net, optimisers = self.plain
        for each, state in zip((net, *optimisers), copy.deepcopy(self.saved[number]), strict=True):
            each.load_state_dict(state)

    def reshard(self):
        self.save()
        self.restart()
        self.load(-1)

    def compare(self):
        if self.ours:
            net, plain = self.ours[0], self.plain[0]
            seamops.synchronize()
            own = plain.table.weight[net.table.local_rows.start : net.table.local_rows.stop]
            assert_close(
                [net.table.weight, *net.head.parameters()],
                [own, *plain.head.parameters()],
                atol=1e-4,
                rtol=1e-4,
                check_device=False,
            )

    @contextlib.contextmanager
    def changing_nothing(self):
        def held():
            net, optimisers = self.ours
            seamops.synchronize()
            states = [list(each.state.values()) for each in optimisers]
            tensors = [net.table.weight, *(weight.detach() for weight in net.parameters())]
            return copy.deepcopy([tensors, states])

        before = held()
        yield
        assert_same(held(), before)

    def listed(self):
        paths = engram.list_checkpoints(self.folder)
        self.meet()  # or a rank outside the group might list the others' next save
        return paths

    def on_disk(self, action):
        self.meet()
        if self.rank == 0:
            action()
        self.meet()

    def meet(self):
        if dist.is_initialized():
            dist.barrier()


def check_run(seed, folder, groups=((None, 1),), device="cpu"):
    run, done = Run(seed, folder / f"run{seed}", groups, device), []
    # No disk fails here, so flushing would only take time.
    with warnings.catch_warnings(), mock.patch.object(os, "fsync"):
        warnings.filterwarnings("ignore", "EngramTable: a parent module's requires_grad_")
        warnings.filterwarnings("error", "(load|save)_checkpoint")
        for name in run.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=ACTIONS_IN_A_RUN):
            done.append(name)
            try:
                getattr(run, name)()
                run.compare()
                run.meet()
            except (Exception, pytest.fail.Exception) as error:
                raise AssertionError(f"seed {seed}, after {', '.join(done)}") from error


def check_runs_on_ranks(folder, seeds):
    counts = range(1, dist.get_world_size() + 1)
    groups = [(dist.new_group(list(range(count))), count) for count in counts]
    for seed in seeds:
        check_run(seed, folder, groups)
