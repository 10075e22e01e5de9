"""A bad index value never reaches memory, and is never silent."""

import re
from dataclasses import replace

import pytest
import torch

import seamops
from seamops._kit.attention.case import Case
from seamops._kit.attention.verify import verify
from seamops._runtime import deferred_faults
from support import assert_same_bits, raises_fault, runs_gpu_kernels, snapshot

pytestmark = pytest.mark.kernel

CASE = Case(6, q_heads=4, kv_heads=2, width=64, block_size=4, table_rows=10)  # 20 slots
KERNELS = {
    "streaming": CASE,
    "rotating": replace(CASE, rotation=True),
    "generic": replace(CASE, width=10),
}


@pytest.fixture(params=KERNELS)
def case(request):
    return KERNELS[request.param]


def assert_faults(args, message):
    before = snapshot(args)
    with raises_fault(re.escape(f"qkv_norm_rope_cache: {message}")):
        seamops.qkv_norm_rope_cache(**args)
    if not runs_gpu_kernels(args["qkv"].device):
        assert_same_bits(snapshot(args), before)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("positions", 10),
        ("positions", -1),
        ("positions", 2**32),
        ("positions", -(2**63)),
        ("slot_mapping", 20),
        ("slot_mapping", 2**32 + 1),
    ],
)
def test_a_bad_entry_is_reported_and_writes_nothing(device, case, name, value):
    args, padded = case.arguments(device), case.arguments(device)
    args[name][4] = value
    assert_faults(args, f"{name}[4] is {value}, expected")
    if runs_gpu_kernels(device):
        padded["slot_mapping"][4] = -1
        verify(padded)
        caches = ("k_cache", "v_cache")
        assert_same_bits({key: args[key] for key in caches}, {key: padded[key] for key in caches})


def test_mrope_positions_are_checked_on_every_axis(device, case):
    args = replace(case, positions="mrope").arguments(device)
    args["positions"][2, 1] = 10
    assert_faults(args, "positions[13] is 10, expected a row of cos_sin, from 0 to below 10")


@pytest.mark.parametrize(
    ("starts", "lengths", "message"),
    [
        ([1, 3, 6], [5, 5], "query_start_loc[0] is 1, expected the first request to start at 0"),
        ([0, 4, 3], [5, 5], "query_start_loc[2] is 3, expected at least the start before it, 4"),
        ([0, -9, 6], [5, 5], "query_start_loc[1] is -9, expected at least the start before it, 0"),
        ([0, 3, 7], [5, 5], "query_start_loc[2] is 7, expected at most the number of tokens, 6"),
        ([0, 3, 6], [5, 2], "seq_lens[1] is 2, expected at least the request's count of new"),
        ([0, 3, 6], [11, 5], "seq_lens[0] is 11, expected at most the number of rows in cos_sin"),
    ],
)
def test_bad_requests_are_reported(device, case, starts, lengths, message):
    args = case.arguments(device) | {
        "positions": None,
        "query_start_loc": torch.tensor(starts, device=device),
        "seq_lens": torch.tensor(lengths, device=device),
    }
    assert_faults(args, message)


def faulty(position):
    args = CASE.arguments("cuda")
    args["positions"][0] = position
    return args


@pytest.mark.gpu
def test_the_earliest_faulting_call_is_reported_once():
    with deferred_faults():  # or the second call may raise the first's fault, and not run
        seamops.qkv_norm_rope_cache(**faulty(11))
        seamops.qkv_norm_rope_cache(**faulty(12))
    with pytest.raises(RuntimeError, match=r"positions\[0\] is 11"):
        seamops.synchronize()
    verify(CASE.arguments("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("by_next_call", [False, True])
def test_a_recorded_fault_is_raised_without_waiting(by_next_call):
    good = CASE.arguments("cuda")
    seamops.qkv_norm_rope_cache(**faulty(11))
    torch.cuda.synchronize()
    look = (lambda: seamops.qkv_norm_rope_cache(**good)) if by_next_call else seamops.check_faults
    with pytest.raises(RuntimeError, match=r"positions\[0\] is 11"):
        look()
    verify(good)


@pytest.mark.gpu
@pytest.mark.large
def test_a_capture_is_not_interrupted_and_a_replay_reports():
    args = CASE.arguments("cuda")
    seamops.qkv_norm_rope_cache(**faulty(11))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        seamops.check_faults()
        seamops.qkv_norm_rope_cache(**args)
    with pytest.raises(RuntimeError, match=r"positions\[0\] is 11"):
        seamops.synchronize()
    args["slot_mapping"][5] = 99
    with raises_fault(r"slot_mapping\[5\] is 99"):
        graph.replay()
