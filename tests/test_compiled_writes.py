"""A compiled call writes where the eager one does, whatever its outputs are views of."""

import pytest
import torch

import seamops
from seamops._kit.accuracy import bits
from support import largest_allocation, normal

pytestmark = pytest.mark.usefixtures("fresh_compiler")

BLOCKS, HEADS, WIDTH = 64, 2, 16


def write_layer(layer, qkv, slots, scale=None):
    if scale is not None:
        layer = layer.view(torch.float8_e4m3fn)
    k_cache, v_cache = layer.chunk(2, -1)
    return seamops.qkv_norm_rope_cache(
        qkv, None, k_cache, v_cache, slots, k_scale=scale, v_scale=scale
    )[0]


def check_each_layer(compiled, device, dtype=torch.float32, *scale):
    """The graph that was made for one layer of the pool serves the others."""
    qkv = normal((3, 3 * HEADS, WIDTH), torch.float32, device)
    slots = torch.tensor([5, 0, 9], device=device)
    for index in (1, 2, 0):
        pool, expected = (
            torch.zeros(3, BLOCKS, 4, HEADS, 2 * WIDTH, dtype=dtype, device=device) for _ in "ab"
        )
        write_layer(expected[index], qkv, slots, *scale)
        compiled(pool[index], qkv, slots, *scale)
        assert bits(expected).any()
        assert torch.equal(pool, expected)
    return lambda: compiled(pool[1], qkv, slots, *scale)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_chunk_of_one_layer_of_a_pool(device, dynamic, mode, scaled):
    compiled = torch.compile(write_layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    store = (torch.uint8, torch.ones(1, device=device)) if scaled else ()
    with mode():
        check_each_layer(compiled, device, *store)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("second_version", [False, True])  # vLLM turns it off
def test_inductor_writes_a_layer_in_place(device, dynamic, second_version):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=second_version):
        call = check_each_layer(torch.compile(write_layer, fullgraph=True, dynamic=dynamic), device)
        assert largest_allocation(call) < BLOCKS * 4 * HEADS * WIDTH * 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_a_view_in_another_dtype_in_place(device, dynamic):
    compiled = torch.compile(write_layer, fullgraph=True, dynamic=dynamic)
    call = check_each_layer(compiled, device, torch.uint8, torch.ones(1, device=device))
    assert largest_allocation(call) < BLOCKS * 4 * HEADS * WIDTH


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_slice_of_an_input_with_an_offset(device, backend):
    rows, table = torch.ones(1, 4, device=device), torch.tensor([[0]], device=device)
    compiled = torch.compile(
        lambda buffer: seamops.moe_combine(rows, table, out=buffer[2:3]),
        fullgraph=True,
        backend=backend,
    )
    whole = torch.zeros(20, 4, device=device)
    assert compiled(whole[3:12]).tolist() == [[1] * 4]
    assert whole.any(1).nonzero().tolist() == [[5]]


def test_a_dtype_that_triton_lacks(device, monkeypatch):
    from torch._inductor import lowering

    if not hasattr(lowering, "is_triton_fp8_dtype_supported"):
        pytest.skip("this PyTorch does not ask what Triton has")
    monkeypatch.setattr(
        lowering, "is_triton_fp8_dtype_supported", lambda dtype, *_, **__: dtype.itemsize > 1
    )
    x = normal((4, 32), torch.float32, device)
    routing = seamops.moe_route(torch.tensor([[1], [0], [1], [0]], device=device), 2)
    expected = seamops.moe_dispatch_fp8(x, routing)[0]
    out = torch.empty_like(expected)
    with torch._inductor.config.patch(force_disable_caches=True):
        torch.compile(lambda: seamops.moe_dispatch_fp8(x, routing, out=out), fullgraph=True)()
    assert torch.equal(bits(out), bits(expected))
