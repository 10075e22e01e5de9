"""What is on disk: whose files go, damage, crashes, earlier saves and memory."""

import concurrent.futures
import errno
import fcntl
import json
import os
import resource
import shutil
import threading
from unittest import mock

import numpy
import pytest
import torch
from checkpoints.common import Model, assert_same, files_of, flip_bit, state_of, trained
from torch import nn

import seamops
from seamops import EngramTable, engram
from seamops.engram import load_checkpoint, save_checkpoint
from support import largest_allocation, normal, refused


def test_folders_that_no_save_made_here_are_untouched(tmp_path):
    folder, model = tmp_path / "here", Model()
    save_checkpoint(tmp_path / "elsewhere", model)
    save_checkpoint(folder, model)
    save_checkpoint(folder / "save-1000", model)
    shutil.copytree(folder / "save-1", folder / "save-7")
    shutil.copytree(tmp_path / "elsewhere/save-1", folder / "save-2")
    (folder / "save-3").mkdir()
    (folder / "save-4").write_text("a file")
    others = {name: data for name, data in files_of(folder).items() if "save-1/" not in name}
    del others["manifest.json"]
    (folder / "save-1/tokenizer.json").write_text("{}")
    for _ in range(2):
        save_checkpoint(folder, model)
    assert others.items() <= files_of(folder).items()
    assert os.listdir(folder / "save-1") == ["tokenizer.json"]
    assert not (folder / "save-1001").exists()


@pytest.mark.parametrize(
    "text", ['{"name": "an app"}', "[]", "text", '{"format_version": 1}', '{"format_version": 3}']
)
def test_someone_elses_manifest_is_untouched(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with refused("manifest.json"):
        save_checkpoint(tmp_path, Model())
    assert os.listdir(tmp_path) == ["manifest.json"]
    assert (tmp_path / "manifest.json").read_text() == text


@pytest.mark.parametrize("second", ["save", "load"])
def test_another_job_waits_for_a_save(tmp_path, second):
    save_checkpoint(tmp_path, Model(), extra="old")
    writing, waiting, fsync, flock = threading.Event(), threading.Event(), os.fsync, fcntl.flock

    def slow_fsync(descriptor):
        writing.set()
        assert waiting.wait(60)
        fsync(descriptor)

    def telling_flock(file, kind):
        try:
            flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            waiting.set()
            flock(file, kind)

    with (
        mock.patch("os.fsync", slow_fsync),
        mock.patch("fcntl.flock", telling_flock),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        first = pool.submit(save_checkpoint, tmp_path, Model(1), extra="first")
        assert writing.wait(60)
        if second == "save":
            save_checkpoint(tmp_path, Model(2), extra="second")
        extra = load_checkpoint(tmp_path, model := Model(3))
        first.result()
    assert extra == ("second" if second == "save" else "first")
    assert_same(state_of(model), state_of(Model(2 if second == "save" else 1)))
    assert len(list(tmp_path.glob("save-*"))) == 1


def test_a_file_system_without_locks_still_saves(tmp_path):
    with (
        mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "not implemented")),
        pytest.warns(UserWarning, match="has no locks"),
    ):
        save_checkpoint(tmp_path, Model(), extra=1)
    assert load_checkpoint(tmp_path, Model()) == 1


@pytest.mark.parametrize("damage", ["flipped", "cut", "removed"])
def test_damage_is_refused_before_anything_changes(tmp_path, damage):
    save_checkpoint(tmp_path, *trained(2), extra={"step": 2})
    loaded = trained(1, seed=1)
    before = state_of(*loaded)
    for path in [tmp_path / "manifest.json", *tmp_path.glob("save-1/*")]:
        whole = path.read_bytes()
        for position in range(len(whole) - 2, 0, -len(whole) // 25):
            if damage == "flipped":
                flip_bit(path, position)
            elif damage == "cut":
                path.write_bytes(whole[:position])
            else:
                path.unlink()
            with pytest.raises((RuntimeError, FileNotFoundError), match="load_checkpoint: "):
                load_checkpoint(tmp_path, *loaded)
            path.write_bytes(whole)
    assert_same(state_of(*loaded), before)


def test_json_files_read_the_same_however_they_were_saved(tmp_path):
    save_checkpoint(tmp_path, Model(), extra={"step": 2})
    assert json.loads((tmp_path / "manifest.json").read_text())["extra"] == {"step": 2}
    for path in tmp_path.rglob("*.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", None, "\r\n"
        )
    assert load_checkpoint(tmp_path, Model()) == {"step": 2}


def test_a_full_disk_is_an_ordinary_error_and_leaves_nothing(tmp_path):
    model = Model(rows=10**5)
    save_checkpoint(tmp_path, model)
    before, limits = files_of(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            save_checkpoint(tmp_path, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(tmp_path) == before


def test_a_crash_or_an_error_at_any_flush_leaves_one_whole_save(tmp_path):
    folder, crashes = tmp_path / "live", []
    save_checkpoint(folder, Model(0), extra=0)

    def copy_of_the_disk(_):
        crashes.append(shutil.copytree(folder, tmp_path / f"crash{len(crashes)}"))

    with mock.patch("os.fsync", copy_of_the_disk):
        save_checkpoint(folder, Model(1), extra=1)
    failures = [tmp_path / f"failure{count}" for count in range(len(crashes))]
    for count, failed in enumerate(failures):
        save_checkpoint(failed, Model(0), extra=0)
        results = [None] * count + [OSError(errno.EIO, "a bad disk")]
        with mock.patch("os.fsync", side_effect=results), pytest.raises(OSError, match="bad disk"):
            save_checkpoint(failed, Model(1), extra=1)
    seen = set()
    for left in crashes + failures:
        seen.add(seed := load_checkpoint(left, model := Model(2)))
        assert_same(state_of(model), state_of(Model(seed)))
        save_checkpoint(left, model)
        assert len(list(left.glob("save-*"))) == 1
    assert seen == {0, 1}


def test_earlier_saves_are_kept_and_load(tmp_path):
    assert engram.list_checkpoints(tmp_path) == []
    for seed in range(4):
        save_checkpoint(tmp_path, Model(seed), extra=seed, keep=3)
    saves = engram.list_checkpoints(tmp_path)
    assert saves == sorted(tmp_path.glob("save-*"))
    for seed, path in zip((1, 2, 3), saves, strict=True):
        model = Model(9)
        assert load_checkpoint(path, model) == seed
        assert_same(state_of(model), state_of(Model(seed)))
    save_checkpoint(tmp_path, model, keep=None)
    assert len(engram.list_checkpoints(tmp_path)) == 4
    save_checkpoint(tmp_path, model)
    assert (
        list(tmp_path.glob("save-*")) == engram.list_checkpoints(tmp_path) == [tmp_path / "save-6"]
    )


def test_a_save_loads_without_its_manifest(tmp_path):
    save_checkpoint(tmp_path, Model(), extra="whole")
    flip_bit(tmp_path / "manifest.json", 30)
    assert load_checkpoint(tmp_path / "save-1", Model()) == "whole"


@pytest.mark.parametrize("storage", ["device", "host"])
def test_no_second_copy_of_a_table_is_made(device, tmp_path, storage):
    table = EngramTable(2**17 + 1, 64, device=device, storage=storage)
    optimisers, rows = [seamops.optim.RowWiseAdagrad(table)], table.weight.shape
    table.write(normal(rows, torch.float32, "cpu"))
    assert largest_allocation(lambda: save_checkpoint(tmp_path, table, optimisers)) <= 2**24
    table.write(torch.zeros(rows))
    assert largest_allocation(lambda: load_checkpoint(tmp_path, table, optimisers)) <= 2**24
    assert torch.equal(table.weight.cpu(), normal(rows, torch.float32, "cpu"))


@pytest.mark.parametrize("block_bytes", [8, 40, 100])
def test_any_shape_and_strides_are_cut_into_blocks(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr("seamops.engram._checkpoints.tensors.BLOCK_BYTES", block_bytes)

    def made(seed):
        model, values = nn.Module(), normal((3, 4, 5), torch.float32, "cpu", seed)
        layouts = [values.permute(2, 0, 1), values.double()[:, ::2], values > 0, values[:0]]
        for place, tensor in enumerate([*layouts, values.sum(), values.bfloat16()[None]]):
            model.register_buffer(f"tensor{place}", tensor)
        return model

    save_checkpoint(tmp_path, made(0))
    load_checkpoint(tmp_path, model := made(1))
    assert_same(state_of(model), state_of(made(0)))


def test_a_lost_manifest_does_not_pass_for_a_new_run(tmp_path):
    for _ in range(2):
        save_checkpoint(tmp_path, Model(), keep=numpy.uint8(2))
    (tmp_path / "manifest.json").unlink()
    with pytest.warns(UserWarning, match="no manifest.json, but it has save-1, save-2"):
        assert engram.list_checkpoints(tmp_path) == []
    with pytest.raises(FileNotFoundError, match="save-1, save-2; load one by its own path"):
        load_checkpoint(tmp_path, Model())


def test_a_deleted_save_does_not_count_as_kept(tmp_path):
    for _ in range(2):
        save_checkpoint(tmp_path, Model(), keep=2)
    shutil.rmtree(tmp_path / "save-2")
    save_checkpoint(tmp_path, Model(), keep=2)
    assert [path.name for path in engram.list_checkpoints(tmp_path)] == ["save-1", "save-3"]
