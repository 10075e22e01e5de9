"""Rule 6: what every operator refuses, with nothing written."""

import contextlib

import pytest
import torch
from operators.trials import CPU, assert_same, every_trial, on, refusal
from torch._subclasses.fake_tensor import FakeTensorMode

import seamops

META, GPU = torch.device("meta"), torch.device("cuda", 0)


def like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def all_on(device, args):
    return {
        n: like(value, device) if torch.is_tensor(value) else value for n, value in args.items()
    }


@contextlib.contextmanager
def nothing_written(trial, args, context):
    outputs = {name: args[name] for name in trial.outputs if not args[name].is_meta}
    before = {name: on(CPU, output) for name, output in outputs.items()}
    yield
    assert_same(outputs, before, f"after the refusal of {context}, ")


def bad_arguments(trial, args):
    """Yields what is wrong, and the arguments to replace."""
    sources = [name for name in trial.inputs if args[name].nbytes > 8]
    for name in trial.tensors:
        tensor = args[name]
        yield f"a complex {name}", {name: tensor.new_zeros(tensor.shape, dtype=torch.complex64)}
        yield f"{name} with more axes", {name: tensor.new_empty(2, 3, 5, *tensor.shape)}
        if name in trial.outputs and tensor.numel() > 1:
            yield (
                f"{name} overlapping itself",
                {name: tensor.as_strided(tensor.shape, [0] * tensor.dim())},
            )
        if name in trial.outputs and tensor.numel() > 1 and sources:
            yield f"{name} overlapping an input", overlapping(args, name, sources[0])
    for name, value in args.items():
        if isinstance(value, str) and trial.way == "raw":
            yield f"an unknown {name}", {name: "unknown"}


def overlapping(args, output, source):
    """Both in one buffer, the output 8 bytes further on."""
    size = args[output].nbytes + args[source].nbytes + 8
    buffer = torch.zeros(size, dtype=torch.uint8, device=args[output].device)
    return {
        name: buffer[start : start + args[name].nbytes]
        .view(args[name].dtype)
        .view(args[name].shape)
        for name, start in ((source, 0), (output, 8))
    }


@every_trial()
def test_a_bad_argument_is_refused_before_anything_is_written(device, trial):
    args = trial.arguments(device)
    for problem, changes in bad_arguments(trial, args):
        # With outputs made to fit them, some other dtypes and ranks are right.
        if trial.way == "returning" and not changes.keys() & set(trial.outputs):
            continue
        with nothing_written(trial, args | changes, problem):
            message = refusal(trial.function, args | changes)
        assert message, f"{problem} was taken"
        assert message.startswith(f"{trial.operator.name}: "), message
        assert any(name in message for name in args), message


def negated(tensor):
    return torch._neg_view(-tensor)


@every_trial()
def test_a_negated_view_is_right_or_refused(device, trial):
    for name in trial.tensors:
        args = trial.arguments(device)
        # PyTorch cannot negate the narrow floats.
        if name in trial.addresses or (args[name].is_floating_point() and args[name].itemsize == 1):
            continue
        args[name], results = negated(args[name]), {}
        if message := refusal(lambda given, into: into.update(trial.run(given)), args, results):
            assert name in message, message
            results = {name: args[name].resolve_neg() for name in trial.outputs}
            assert_same(results, {name: trial.before[name] for name in results})
        else:
            trial.assert_as_usual(device, {n: each.resolve_neg() for n, each in results.items()})


def layouts(tensors):
    """The stride of an axis of one element means nothing."""
    return {
        name: (
            t.dtype,
            t.shape,
            [step for step, size in zip(t.stride(), t.shape, strict=True) if size > 1],
        )
        for name, t in tensors.items()
    }


@every_trial()
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_with_no_data_give_the_same_layouts(device, trial, kind):
    args, grads = trial.arguments(device), trial.grads(device)
    results, found = trial.train(args, grads)
    place = META if kind == "meta" else args[trial.tensors[0]].device
    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        traced, traced_found = trial.train(all_on(place, args), all_on(place, grads))
    assert layouts(traced) == layouts(results)
    assert layouts(traced_found) == layouts(found)
    assert {result.device for result in traced.values()} == {place}


def has_two_tensors(trial):
    return len(trial.tensors) > 1


def assert_one_meta_tensor_is_refused(names, args, function):
    for name in names:
        message = refusal(function, args | {name: like(args[name], META)})
        assert message, f"{name} alone was a meta tensor, and was taken"
        assert "meta" in message


@every_trial(has_two_tensors)
def test_one_meta_tensor_is_refused(device, trial):
    args = trial.arguments(device)
    with nothing_written(trial, args, "a meta tensor"):
        assert_one_meta_tensor_is_refused(trial.tensors, args, trial.function)
    with FakeTensorMode():
        assert_one_meta_tensor_is_refused(trial.tensors, all_on(device, args), trial.function)


@every_trial(has_two_tensors, costly=True)
@pytest.mark.usefixtures("fresh_compiler")
def test_one_meta_tensor_is_refused_when_compiled(device, trial):
    compiled = torch.compile(trial.function, fullgraph=True, backend="aot_eager")
    # One fake kernel sees them all, and the test above has tried each.
    assert_one_meta_tensor_is_refused(trial.tensors[-1:], trial.arguments(device), compiled)


def assert_cpu_and_gpu_do_not_mix(trial, cpu_args, gpu_args, may_be_pinned):
    """A tensor that may be in pinned memory is refused in other host memory, where that shows."""
    for name in trial.tensors:
        if name not in may_be_pinned:
            message = refusal(trial.function, gpu_args | {name: cpu_args[name]})
            assert message, f"{name} alone was on the CPU, and was taken"
        if not set(trial.tensors) - {name} <= set(may_be_pinned):
            message = refusal(trial.function, cpu_args | {name: gpu_args[name]})
            assert message, f"{name} alone was on the GPU, and was taken"


@pytest.mark.gpu
@every_trial(has_two_tensors)
def test_cpu_and_gpu_tensors_do_not_mix(trial):
    cpu_args, gpu_args = trial.arguments(CPU), trial.arguments(GPU)
    with nothing_written(trial, cpu_args, "a mix"), nothing_written(trial, gpu_args, "a mix"):
        assert_cpu_and_gpu_do_not_mix(trial, cpu_args, gpu_args, ())


@every_trial(has_two_tensors)
def test_fake_cpu_and_gpu_tensors_do_not_mix(trial):
    args = trial.arguments(CPU)
    with FakeTensorMode():
        both = all_on(CPU, args), all_on(GPU, args)
        assert_cpu_and_gpu_do_not_mix(trial, *both, trial.operator.on_host)


ROWS = torch.ones(4, 128)
TILES = seamops.Quantization(torch.float8_e4m3fn, block=(128, 128))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: seamops.jagged_to_dense(ROWS, [0, 2, 4], 3),
            "offsets has type int, expected Tensor",
        ),
        (lambda: seamops.lengths_to_offsets([1, 2]), "lengths has type list, expected Tensor"),
        (lambda: seamops.quantize(ROWS, TILES), "block has type tuple, expected int"),
        (lambda: seamops.moe_gate(ROWS, 2.0), "moe_gate: k has type float, expected int"),
    ],
)
def test_an_argument_of_another_type_is_named(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()
