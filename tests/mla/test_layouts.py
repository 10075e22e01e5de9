"""Each layout's bytes, beside its formula and beside vLLM's kernel for it."""

import copy
import importlib.util
import io

import pytest
import torch
from mla.calls import LATENT_WIDTHS, call, check, exact_inputs, in_layout

import seamops
from seamops import MlaCache
from seamops._kit import formats
from seamops._kit.accuracy import bits, check_same_bits
from seamops._kit.mla import peers, reference
from seamops._kit.references import named_by

E4M3 = torch.float8_e4m3fn
EXACT = {"tokens": 11, "gamma_dtype": "none"}


def fp8(x, block, floor):
    """The codes, and each block's exponent."""
    blocks = x.unflatten(1, (-1, block))
    exponents = (blocks.abs().amax(2) / 448).clamp(min=floor).log2().ceil()
    return formats.encode(blocks / exponents.exp2()[..., None], E4M3).flatten(1), exponents


def fp4(x):
    blocks = x.unflatten(1, (-1, 16))
    scales = formats.encode((blocks.abs().amax(2) / 6).clamp(min=2.0**-9), E4M3)
    codes = formats.encode(blocks / formats.decode(scales, E4M3)[..., None], formats.FP4).flatten(1)
    return codes[:, 0::2] + 16 * codes[:, 1::2], scales


def token_bytes(layout, rows):
    """What lies together in a page, and what comes after all of that page's tokens."""
    rope = rows[:, -64:].bfloat16().view(torch.uint8)
    if layout == "fp8-656":
        codes, exponents = fp8(rows[:, :512], 128, 1e-4)
        return torch.cat((codes, exponents.exp2().float().view(torch.uint8), rope), 1), rope[:, :0]
    if layout == "fp8-584":
        codes, exponents = fp8(rows[:, :448], 64, 1e-4 / 448)
        return torch.cat((codes, rope), 1), torch.nn.functional.pad(exponents + 127, (0, 1)).byte()
    if layout == "fp8-528":
        codes, exponents = fp8(rows, 32, 1e-4 / 448)
        return torch.cat((codes, (exponents + 127).byte()), 1), rope[:, :0]
    return torch.cat(fp4(rows), 1), rope[:, :0]


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LATENT_WIDTHS)
def test_the_bytes_are_the_formula_s(device, layout):
    args = exact_inputs(in_layout(device, layout, **EXACT))
    expected, block_size = args["pool"].to("cpu", copy=True), args["buffer"].shape[1]
    kv, table, positions = (args[name].cpu() for name in ("kv", "cos_sin", "positions"))
    rows = reference.turn(kv.double(), table[positions].double(), "gptj")
    for slot, data, after in zip(args["slot_mapping"].tolist(), *token_bytes(layout, rows)):  # noqa: B905
        page, row = divmod(slot, block_size)
        if slot >= 0:
            expected[page, row * len(data) :][: len(data)] = data
            expected[page, block_size * len(data) + row * len(after) :][: len(after)] = after
    call(args)
    check_same_bits("the pool", args["pool"].cpu(), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("layout", LATENT_WIDTHS)
def test_with_norms_at_a_model_s_sizes(device, layout):
    is_v4 = layout != "fp8-656"
    sizes = {"q_heads": 16, "q_width": 448 if is_v4 else 128}
    args = in_layout(device, layout, **sizes, norm_rope_part=is_v4, q_norm=is_v4)
    check(args | {"q_out": args["q"]})


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, E4M3, torch.int8])
def test_a_plain_buffer_of_any_dtype(device, dtype):
    scale = torch.tensor([0.01], device=device) if dtype.itemsize == 1 else None
    check(in_layout(device, "plain", dtype, scale))


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
@pytest.mark.parametrize(
    ("layout", "dtype", "with_q"),
    [
        ("plain", torch.bfloat16, True),
        ("plain", E4M3, True),
        ("fp8-656", torch.uint8, False),
        ("fp8-584", torch.uint8, True),
        ("fp8-584", torch.uint8, False),
        ("fp8-528", torch.uint8, True),
        ("fp8-528", torch.uint8, False),
        ("fp4-288", torch.uint8, False),
    ],
)
def test_the_bytes_are_vllm_s(layout, dtype, with_q):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("vLLM writes these bytes on NVIDIA cards with fp8")
    if layout == "fp4-288" and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("vLLM's kernel needs Blackwell's fp4 instructions")
    device, is_v4 = torch.device("cuda"), LATENT_WIDTHS.get(layout) == 448
    options = EXACT | {"q_heads": 16 * with_q, "q_width": 448, "block_size": 64}
    options["table_dtype"] = "float32" if is_v4 else "bfloat16"
    scale = torch.tensor([0.5], device=device) if dtype == E4M3 else None
    ours, theirs = (exact_inputs(in_layout(device, layout, dtype, scale, **options)) for _ in "ab")
    if layout == "fp8-656":  # its kernel for this does not turn
        ours["cos_sin"] = theirs["cos_sin"] = None
    q, their_q = call(ours), peers.bind_vllm(**named_by(peers.bind_vllm, theirs))()
    check_same_bits("the pool", bits(ours["pool"]), bits(theirs["pool"]))
    if with_q:  # its kernel for a plain cache does not turn the Q of a padding token
        turned = ours["slot_mapping"] >= (0 if layout == "plain" else -1)
        check_same_bits("q", q[turned], their_q[turned])


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(
    ("layout", "made"),
    [
        ("fp8-656", "outside"),
        pytest.param("fp8-584", "inside", marks=pytest.mark.slow),
        pytest.param("fp4-288", "outside", marks=pytest.mark.slow),
    ],
)
def test_a_compiled_call_writes_the_buffer(device, layout, made, backend):
    def write(q, kv, cos_sin, buffer, cache, slot_mapping, positions):
        cache = MlaCache.view(buffer, layout) if cache is None else cache
        return seamops.mla_norm_rope_cache(q, kv, cos_sin, cache, slot_mapping, positions=positions)

    compiled = torch.compile(write, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (9, 21):
        eager, args = (in_layout(device, layout, tokens=tokens) for _ in "ab")
        given = named_by(write, args) | {"buffer" if made == "outside" else "cache": None}
        check_same_bits("q", compiled(**given), write(**named_by(write, eager)))
        check_same_bits("the pool", args["pool"], eager["pool"])


def test_a_copy_is_still_views_of_one_buffer():
    buffer = torch.zeros(2, 4, 656, dtype=torch.uint8)
    saved = io.BytesIO()
    torch.save((buffer, MlaCache.view(buffer, "fp8-656")), saved)
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for own, cache in (loaded, copy.deepcopy(loaded)):
        own.fill_(0)
        cache.scales[1, 2, 3] = 1
        assert own.nonzero().tolist() == [[1, 2, 526], [1, 2, 527]]
    assert not buffer.any()
