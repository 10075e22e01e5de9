"""What is particular to `qkv_norm_rope` in PyTorch: its views, what it saves, and its errors."""

from dataclasses import replace

import pytest
import torch
from attention.training_calls import for_training, random_grads, train, with_leaves
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import seamops
from seamops._kit.attention import reference
from seamops._kit.attention.case import Case
from support import assert_same_bits, raises_fault, refused, runs_gpu_kernels

CASE = Case(6, q_heads=4, kv_heads=2, width=32, table_rows=10)
each_form = pytest.mark.parametrize("packed", [False, True], ids=["three", "packed"])


@each_form
@pytest.mark.parametrize("training", [False, True])
def test_an_unchanged_v_is_not_copied(device, packed, training):
    args = for_training(CASE.arguments(device), packed=packed)
    v = seamops.qkv_norm_rope(**(with_leaves(args)[0] if training else args))[2]
    assert v.is_set_to(reference.split(args)[2])


class Calls(TorchDispatchMode):
    """Lists the ops that move data, which views and the private ops for faults do not."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        self.names += [] if op.is_view or op.name().startswith("seamops::_") else [op.name()]
        return op(*args, **kwargs or {})


@each_form
def test_each_way_is_one_op_with_no_copy_of_a_transposed_gradient(device, packed):
    args = for_training(CASE.arguments(device), packed=packed)
    grads = random_grads(args)
    grads = {n: grad.transpose(0, 1).contiguous().transpose(0, 1) for n, grad in grads.items()}
    with Calls() as calls:
        train(args, grads)
    assert calls.names == [f"seamops::qkv_norm_rope{way}_functional" for way in ("", "_backward")]


@pytest.mark.parametrize("norms", ["qk", "k", ""])
def test_only_what_is_normed_is_saved(device, norms):
    args, saved = with_leaves(for_training(replace(CASE, norms=norms).arguments(device)))[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        seamops.qkv_norm_rope(**args)
    kept = [name for name, part in zip("qkv", args["qkv"], strict=True) if part.data_ptr() in saved]
    assert kept == list(norms)


@each_form
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(device, packed, reentrant):
    case = replace(CASE, weight_dtype=torch.float32)
    args = for_training(case.arguments(device), packed=packed)
    grads = random_grads(args)
    expected = train(args, grads)
    args, leaves = with_leaves(args)
    qkv = args.pop("qkv")

    def layer(*parts):
        return seamops.qkv_norm_rope(parts[0] if packed else parts, **args)

    with torch.autocast(device.type, torch.bfloat16):
        results = checkpoint(layer, *[qkv] if packed else qkv, use_reentrant=reentrant)
    torch.autograd.backward(results, [*grads.values()])
    assert_same_bits({n: leaf.grad for n, leaf in leaves.items()}, {n: expected[n] for n in leaves})


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_a_packed_gradient_is_still_written_by_one_op(device):
    compiled = torch.compile(seamops.qkv_norm_rope, fullgraph=True, backend="aot_eager")
    args = for_training(CASE.arguments(device), packed=True)
    # Adding a padded gradient for V would lose the sign of these zeros.
    grads = random_grads(args) | {"v_out": torch.full((6, 2, 32), -0.0).to(args["qkv"])}
    assert_same_bits(train(args, grads, compiled), train(args, grads))


def test_a_second_derivative_of_a_packed_qkv_is_refused(device):
    args, leaves = with_leaves(for_training(CASE.arguments(device), packed=True))
    q = seamops.qkv_norm_rope(**args)[0]
    with refused("qkv_norm_rope_backward: the gradient of a packed qkv requires a gradient"):
        torch.autograd.grad(q.sum(), leaves["qkv"], create_graph=True)


@pytest.mark.kernel
@pytest.mark.parametrize("width", [32, 10])
@pytest.mark.parametrize("value", [10, -1, 2**32])
def test_a_bad_position_is_a_fault_each_way(device, width, value):
    args = for_training(replace(CASE, width=width).arguments(device), packed=True)
    args["positions"][4] = value
    with raises_fault(rf"qkv_norm_rope: positions\[4\] is {value}, expected a row of cos_sin"):
        seamops.qkv_norm_rope(**args)
    grads = {f"grad_{name[0]}": grad for name, grad in random_grads(args).items()}
    found = torch.zeros_like(args["qkv"])
    with raises_fault(rf"qkv_norm_rope_backward: positions\[4\] is {value}, expected a row"):
        torch.ops.seamops.qkv_norm_rope_backward(**grads, **args, grad_qkv=found)
    assert runs_gpu_kernels(device) or not found.any()


def heads(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


Q, KV, PACKED = heads(6, 4, 32), heads(6, 2, 32), heads(6, 8, 32)
REFUSALS = [
    ({"qkv": (Q, KV)}, "qkv has 2 tensors, expected 1 or 3"),
    ({"qkv": (Q, KV, None)}, "qkv_v is missing, expected a tensor"),
    ({"qkv": (Q, None, KV)}, "qkv_k is missing, expected a tensor"),
    ({"qkv": (Q, KV.float(), KV)}, "qkv_k has dtype float32, expected bfloat16 like Q"),
    ({"qkv": (Q, heads(6, 2, 16), KV)}, "qkv_k has shape [6, 2, 16], expected [6, 2, 32]"),
    ({"qkv": (Q, KV, Q)}, "qkv_v has shape [6, 4, 32], expected [6, 2, 32]"),
    ({"qkv": (Q[None], KV, KV)}, "qkv has shape [1, 6, 4, 32], expected [T, Hq, D]"),
    ({"qkv": (Q, KV, heads(6, 2, 2049))}, "qkv_v has heads of width 2049, expected at most 2048"),
    ({"kv_heads": 3}, "kv_heads is 3, expected 2 as in qkv_k"),
    ({"qkv": PACKED}, "kv_heads is missing, expected a number with a packed qkv"),
    ({"qkv": PACKED, "kv_heads": 5}, "kv_heads is 5, expected at most 4"),
    ({"qkv": PACKED, "kv_heads": -1}, "kv_heads is -1, expected at least 0"),
    ({"qkv": heads(6, 256), "kv_heads": 2}, "qkv has shape [6, 256], expected [T, Hq + 2*kv_heads"),
    ({"qkv": heads(6, 8, 33), "kv_heads": 2}, "qkv has heads of width 33, expected an even width"),
    ({"qkv": PACKED.double(), "kv_heads": 2}, "qkv has dtype float64, expected float32, "),
    ({"positions": None}, "positions is missing, expected a tensor with cos_sin"),
    ({"norm_across_heads": True}, "q_gamma has shape [32], expected [128], the width of all heads"),
    ({"k_gamma": heads(64)}, "k_gamma has shape [64], expected [32], a head's width"),
    ({"rope_start": -2}, "rope_start is -2, expected at least 0"),
    ({"rope_start": 2}, "rope_start is 2, expected at most 0, so that the 32 elements that turn"),
    ({"q_multiplier": heads(6)}, "q_multiplier has dtype bfloat16, expected float32"),
    ({"q_multiplier": torch.ones(6, 1)}, "q_multiplier has shape [6, 1], expected [6]"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSALS, ids=[text for _, text in REFUSALS])
def test_refusals_name_the_argument(changes, message):
    with refused(f"qkv_norm_rope: {message}"):
        seamops.qkv_norm_rope(**for_training(CASE.arguments("cpu")) | changes)


BACKWARD_REFUSALS = [
    ({"q_gamma": heads(32)}, "qkv is missing, expected a tensor, since it is normed"),
    ({"grad_qkv_v": KV.clone()}, "grad_qkv_v is given, expected None with no grad_v"),
    ({"grad_qkv": PACKED, "kv_heads": 2}, "grad_v is missing, expected a tensor with kv_heads"),
    ({"grad_qkv": PACKED}, "grad_qkv has shape [6, 8, 32], expected [6, 4, 32]"),
    ({"grad_q_gamma": heads(32)}, "grad_q_gamma is given, expected None with no q_gamma"),
    ({"grad_qkv": Q}, "grad_qkv overlaps grad_q"),
]


@pytest.mark.parametrize(("changes", "message"), BACKWARD_REFUSALS)
def test_the_backward_refuses_what_it_cannot_use(changes, message):
    with refused(f"qkv_norm_rope_backward: {message}"):
        torch.ops.seamops.qkv_norm_rope_backward(grad_q=Q, grad_k=KV, **changes)
