"""linear_cross_entropy, which is no kernel and so misses the tests of tests/operators."""

import functools
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import row_calls
import seamops
from row_calls import each_of, sampled
from seamops._kit.loss import reference
from seamops._loss import chunks
from support import (
    FLOATS,
    LAYOUTS,
    assert_same_bits,
    forbid_host_sync,
    normal,
    refused,
    relaid,
    replayed,
    snapshot,
    untouched,
)

pytestmark = pytest.mark.usefixtures("small_chunks")

either_cut = each_of("sizes", {"by classes": ((2, 9), 901), "by rows": ((3, 301), 33)})
INPUTS = ("hidden", "weight", "bias")


def inputs(device, sizes=((2, 9), 901), dtype=torch.float32, width=16, seed=0):
    rows, classes = sizes
    target = torch.randint(classes, rows, generator=torch.Generator().manual_seed(seed))
    target.view(-1)[1::4] = -100
    return {
        "hidden": normal((*rows, width), dtype, device, seed),
        "weight": normal((classes, width), dtype, device, seed + 1) / 2,
        "target": target.to(device),
        "bias": normal(classes, dtype, device, seed + 2),
    }


def train(args, function=seamops.linear_cross_entropy, wanted=INPUTS):
    """The loss and the gradients. With no reduction, each row has a weight of its own."""
    leaves = {n: args[n].detach().requires_grad_() for n in wanted if args[n] is not None}
    loss = function(**args | leaves)
    grad = 1.5 + torch.arange(loss.numel(), device=loss.device).view(loss.shape).sin()
    found = torch.autograd.grad(loss, list(leaves.values()), grad.to(loss.dtype))
    return {"loss": loss.detach(), **dict(zip(leaves, found, strict=True))}


def in_float64(args):
    return args | {name: args[name].double() for name in INPUTS if args[name] is not None}


def assert_as_accurate(ours, plain, exact):
    """Within twice the error of PyTorch's own layer and loss, and a few roundings."""
    for name, right in exact.items():
        assert (ours[name].dtype, ours[name].shape) == (plain[name].dtype, plain[name].shape), name
        assert torch.equal(ours[name].isnan(), right.isnan()), name
        error, allowed = ((each[name] - right).nan_to_num().norm() for each in (ours, plain))
        roundings = 8 * 2.0**-23 + torch.finfo(ours[name].dtype).eps / 2
        assert error <= 2 * allowed + roundings * right.nan_to_num().norm(), name


def verify(args):
    plain, exact = (
        train(each, reference.linear_cross_entropy) for each in (args, in_float64(args))
    )
    assert_as_accurate(train(args), plain, exact)


@settings(row_calls.property_test, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_any_options(device, data):
    draw = data.draw
    sizes = draw(sampled([((2, 9), 901), ((700,), 33), ((), 300), ((0,), 9), ((300,), 300)]))
    width = draw(sampled([16, 1, 21, 0]))
    args = inputs(device, sizes, draw(sampled(FLOATS)), width, draw(st.integers(0, 1000)))
    args["target"] = args["target"].to(draw(sampled([torch.int64, torch.int32])))
    args = {name: relaid(value, draw(sampled(LAYOUTS))) for name, value in args.items()}
    options = {
        "bias": draw(sampled([None, args["bias"]])),
        "reduction": draw(sampled(["mean", "none", "sum"])),
        "label_smoothing": draw(sampled([0.0, 0.1])),
        "logit_scale": draw(sampled([1.0, 0.3])),
        "softcap": draw(sampled([None, 3.0])),
    }
    verify(args | options)


class Matmuls(TorchDispatchMode):
    """Looks inside the two ops, and notes the size of each matmul."""

    def __init__(self):
        super().__init__()
        self.products = 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if "linear_cross_entropy" in op.name():
            with self:
                key = torch.DispatchKey.CompositeExplicitAutograd
                return op._op_dk(key, *args)
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            a, b = [each for each in args if torch.is_tensor(each)][-2:]
            if len(a) > 1:  # a GPU sums the bias's gradient with a row of ones
                self.products += a.numel() * b.shape[1]
        return op(*args, **kwargs or {})


@either_cut
@pytest.mark.parametrize(
    ("wanted", "matmuls"), [(INPUTS, 4), (["hidden"], 3), (["weight"], 3), (["bias"], 2)], ids=str
)
def test_a_frozen_input_costs_no_matmul_and_changes_no_bits(device, sizes, wanted, matmuls):
    args = inputs(device, sizes, torch.bfloat16)
    with Matmuls() as counter:
        found = train(args, wanted=wanted)
    assert counter.products == matmuls * args["hidden"].numel() * len(args["weight"])
    everything = train(args)
    assert_same_bits(found, {name: everything[name] for name in found})


@either_cut
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_a_buffer_held_before_makes_no_difference(device, sizes, dtype, monkeypatch):
    args, new_empty = inputs(device, sizes, dtype), torch.Tensor.new_empty
    usual = train(args)
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda *a, **k: new_empty(*a, **k).fill_(math.nan)
    )
    assert_same_bits(train(args), usual)


@either_cut
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradient(device, sizes, mode):
    args = inputs(device, sizes) | {"reduction": "none"}
    with mode():
        loss = seamops.linear_cross_entropy(**args | {"weight": torch.nn.Parameter(args["weight"])})
    assert not loss.requires_grad
    assert torch.equal(loss, train(args)["loss"])


@either_cut
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(device, sizes, dtype, hidden_dtype):
    args = inputs(device, sizes)
    args["hidden"] = args["hidden"].to(hidden_dtype)

    def cast(function):
        return torch.autocast(device.type, dtype)(function)

    ours = train(args, cast(seamops.linear_cross_entropy))
    plain = train(args, cast(reference.linear_cross_entropy))
    assert_as_accurate(ours, plain, train(in_float64(args), reference.linear_cross_entropy))
    rounded = {name: args[name].to(dtype) for name in INPUTS}
    assert ours["loss"] == seamops.linear_cross_entropy(**args | rounded)


def test_autocast_around_the_backward_alone_changes_nothing(device):
    args = inputs(device, dtype=torch.float16)
    function = torch.autocast(device.type, enabled=False)(seamops.linear_cross_entropy)
    with torch.autocast(device.type, torch.bfloat16):
        found = train(args, function)
    assert_same_bits(found, train(args))


def test_a_loss_scale_keeps_small_fp16_gradients(device):
    """Each logit's gradient is below fp16's least number until it is scaled."""
    args = inputs(device, ((8,), 900), torch.float16) | {"logit_scale": 2.0**-26}
    found = train(args, lambda **given: 2.0**24 * seamops.linear_cross_entropy(**given))
    exact = train(
        in_float64(args), lambda **given: 2.0**24 * reference.linear_cross_entropy(**given)
    )
    assert (found["weight"] - exact["weight"]).norm() < 0.002 * exact["weight"].norm()


@each_of("sizes", {"by classes": ((4,), 2**15), "by rows": ((2**15,), 4)})
def test_many_chunks_are_summed_in_fp32(device, sizes, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_CHUNK_BYTES", 1)
    args = inputs(device, sizes, torch.bfloat16, width=4)
    # Every term then has one sign, so a sum in bf16 would stall.
    args["hidden"], args["weight"] = args["hidden"].abs() / 8, args["weight"].abs() / 8
    args["weight"][0] = args["target"][:] = 0
    exact = train(in_float64(args), reference.linear_cross_entropy)
    for name, gradient in train(args).items():
        assert (gradient - exact[name]).norm() <= 2.0**-8 * exact[name].norm(), name


@either_cut
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_ignored_row_reaches_nothing(device, sizes, value):
    args = inputs(device, sizes)
    ignored = args["target"] == -100
    dirty = train(args | {"hidden": args["hidden"].masked_fill(ignored[..., None], value)})
    assert_same_bits(dirty, train(args))
    assert not dirty["hidden"][ignored].any()


@either_cut
def test_every_row_is_ignored(device, sizes):
    args = inputs(device, sizes)
    args["target"][:] = -100
    found = train(args)
    assert found.pop("loss").isnan()
    assert not any(gradient.any() for gradient in found.values())


def test_a_bias_that_masks_whole_chunks(device):
    args = inputs(device)
    args["bias"][:600] = -math.inf
    args["target"] = torch.where(args["target"] < 0, -100, args["target"].clamp(min=600))
    verify(args)


@either_cut
def test_backward_overwrites_nothing_and_saves_little(device, sizes):
    args, saved = inputs(device, sizes, torch.bfloat16), []
    leaves = [args[name].requires_grad_() for name in INPUTS]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = seamops.linear_cross_entropy(**args, reduction="none")
    given_addresses = {tensor.data_ptr() for tensor in args.values()}
    assert sum(t.numel() for t in saved if t.data_ptr() not in given_addresses) == 3 * loss.numel()

    grad = normal(loss.shape, torch.float32, device)
    watched = args | {"grad": grad, "loss": loss} | dict(enumerate(saved))
    before = snapshot(watched)
    first, second = (
        dict(zip(INPUTS, torch.autograd.grad(loss, leaves, grad, retain_graph=True), strict=True))
        for _ in range(2)
    )
    assert_same_bits(first, second)
    assert_same_bits(snapshot(watched), before)


def test_the_result_may_be_changed_in_place(device):
    def weighted(**given):
        return seamops.linear_cross_entropy(**given).mul_(2)

    args = inputs(device) | {"reduction": "none"}
    assert_same_bits(train(args, weighted), {name: 2 * t for name, t in train(args).items()})


def test_a_gradient_that_cannot_be_given_is_refused(device):
    args = inputs(device)
    with forward_ad.dual_level(), refused("linear_cross_entropy: weight requires a gradient"):
        seamops.linear_cross_entropy(
            **args | {"weight": forward_ad.make_dual(args["weight"], args["weight"])}
        )
    args["hidden"].requires_grad_()
    with refused("linear_cross_entropy: its gradient has no gradient"):
        torch.autograd.grad(seamops.linear_cross_entropy(**args), args["hidden"], create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    args = inputs(device)
    leaves = {name: args[name].detach().requires_grad_() for name in INPUTS}
    loss = checkpoint.checkpoint(
        lambda hidden, weight, bias: seamops.linear_cross_entropy(
            hidden, weight, args["target"], bias=bias
        ),
        *leaves.values(),
        use_reentrant=reentrant,
    )
    (1.5 * loss).backward()
    found = {name: leaf.grad for name, leaf in leaves.items()}
    assert_same_bits({"loss": loss.detach(), **found}, train(args))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_meta_tensors_give_the_same_layouts(reduction):
    def layouts(device):
        args = inputs("cpu") | {"weight": normal((16, 901), torch.float32, "cpu").T}
        found = train({n: t.to(device) for n, t in args.items()} | {"reduction": reduction})
        return {name: (t.shape, t.stride(), t.dtype) for name, t in found.items()}

    assert layouts("meta") == layouts("cpu")


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("reduction", "autocast"), [("none", False), ("mean", True)])
def test_it_compiles_once_for_any_batch(device, backend, reduction, autocast):
    def function(**given):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return seamops.linear_cross_entropy(**given, reduction=reduction, softcap=5.0)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for rows, stance in (((3, 37), "default"), ((5, 75), "fail_on_recompile")):
        args = inputs(device, (rows, 300))
        with torch.compiler.set_stance(stance):
            assert_same_bits(train(args, compiled), train(args, function))


def test_an_exported_program_has_the_same_gradients(device):
    class Loss(torch.nn.Module):
        def forward(self, hidden, weight, target, bias):
            return seamops.linear_cross_entropy(hidden, weight, target, bias=bias)

    args = inputs(device)
    assert_same_bits(train(args, torch.export.export(Loss(), (), args).module()), train(args))


def peak_beyond_the_gradients(args):
    device = args["hidden"].device
    with torch.profiler.profile(profile_memory=True) as profile:
        found = train(args)
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [
        event.nbytes()
        for event in events
        if event.name() == "[memory]" and event.device_type().name == device.type.upper()
    ]
    return int(torch.tensor(changes).cumsum(0).max()) - sum(t.nbytes for t in found.values())


@each_of("sizes", {"by classes": ((512,), 8192), "by rows": ((8192,), 512)})
def test_the_logits_never_exist_at_once(device, sizes):
    args = inputs(device, sizes)
    train(args)  # a GPU's first matmul allocates a workspace
    logits_bytes = 512 * 8192 * 4
    assert 0.25 * logits_bytes <= peak_beyond_the_gradients(args) < 0.3 * logits_bytes


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_real_output_layer_needs_under_a_gibibyte(dtype):
    gpu = torch.device("cuda")
    untouched((8 * 2**30,), torch.uint8, gpu)
    args = {
        "hidden": torch.randn(8192, 4096, dtype=dtype, device=gpu),
        "weight": torch.randn(151936, 4096, dtype=dtype, device=gpu) / 64,
        "target": torch.randint(151936, (8192,), device=gpu),
        "bias": None,
    }
    with torch.autocast("cuda", torch.bfloat16):
        assert 2**28 < peak_beyond_the_gradients(args) <= 2**30


@pytest.mark.gpu
@either_cut
def test_it_has_no_host_sync_and_runs_in_a_graph(sizes):
    args, others = (inputs("cuda", sizes, torch.bfloat16, seed=seed) for seed in (0, 5))
    replay = replayed(functools.partial(train, args))
    for name, tensor in args.items():
        tensor.copy_(others[name])
    with forbid_host_sync():
        expected = train(others)
    assert_same_bits(replay(), expected)
