"""Rule 4: every operator under `opcheck`, `torch.export` and `torch.compile`."""

import pytest
import torch
from operators.trials import (
    BLANK,
    CPU,
    assert_same,
    detached,
    every_trial,
    fill_bytes,
    first_trials,
    gradients,
    is_main,
    on,
    ways_of,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from seamops._kit.accuracy import bits
from support import slow

pytestmark = pytest.mark.usefixtures("fresh_compiler")

MARGIN = 16  # elements of any dtype keep their alignment this far apart
SIZES = 37, 75


class Recorder(TorchDispatchMode):
    """Keeps a copy of the arguments of each seamops op."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.namespace == "seamops":
            copies = tree_map_only(torch.Tensor, lambda t: on(t.device, t), (args, kwargs or {}))
            self.calls.append((op, *copies))
        return op(*args, **kwargs or {})


@every_trial(lambda trial: trial.way in ways_of(trial.case)[:2])
def test_opcheck(device, trial):
    args, grads = trial.arguments(device), trial.grads(device)
    with Recorder() as recorder:
        results, found = trial.train(args, grads)
    trial.assert_as_usual(device, results, found)
    assert recorder.calls
    # What only a backward pass calls may have unspecified results, and has samples of its own.
    for number, (op, args, kwargs) in enumerate(recorder.calls):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        tests = ["test_autograd_registration", "test_faketensor"]
        # The other two compare values, which PyTorch cannot do for the narrow floats.
        if not any(tensor.is_floating_point() and tensor.itemsize == 1 for tensor in tensors):
            tests.append("test_schema")
            if trial in first_trials() and number == 0:
                tests.append("test_aot_dispatch_dynamic")
        torch.library.opcheck(op, args, kwargs, test_utils=tests)


class Module(torch.nn.Module):
    def __init__(self, trial, args):
        super().__init__()
        self.function = trial.function
        self.constants = {name: value for name, value in args.items() if not torch.is_tensor(value)}

    def forward(self, tensors):
        return self.function({**self.constants, **tensors})


@every_trial(costly=True)
def test_export(device, trial):
    def tensors(args):
        return {name: args[name] for name in trial.case.tensors}

    example = trial.arguments(device)
    exported = torch.export.export(Module(trial, example), (tensors(example),))
    # Decomposing a program rewrites what it writes in place.
    writes = set(trial.tensors) & set(trial.outputs)
    for program in (exported, exported.run_decompositions({})) if writes else (exported,):
        args = trial.arguments(device)
        trial.assert_as_usual(device, trial.results(args, program.module()(tensors(args))))


class Pools:
    """Holds each tensor inside a larger one, which itself starts past the start of its storage.

    A tensor is a `"slice"` of its pool, as `pool[16:-16]`, or an `"item"`, as `pool[1]`.
    """

    def __init__(self, trial, device, view, training):
        self.trial, self.device = trial, device
        args = trial.arguments(device)
        self.constants = {name: value for name, value in args.items() if not torch.is_tensor(value)}
        self.axes, self.wholes, self.pools = {}, {}, {}
        for name in trial.case.tensors:
            tensor = args[name]
            if view == "slice" and tensor.dim():
                self.axes[name] = axis = tensor.stride().index(max(tensor.stride()))
                shape = [size + 3 * MARGIN * (n == axis) for n, size in enumerate(tensor.shape)]
                whole = tensor.new_empty_strided(shape, tensor.stride())
                pool = whole.narrow(axis, MARGIN, shape[axis] - MARGIN)
            else:
                # PyTorch compiles again if a pool is dense at one size and not at the next. A gap
                # between the items, wider than any padding of theirs, keeps it from being dense.
                step = (trial.case.tensors[name].span // tensor.itemsize // MARGIN + 2) * MARGIN
                whole = tensor.new_empty_strided((4, *tensor.shape), (step, *tensor.stride()))
                pool = whole[1:]
            fill_bytes(whole, BLANK)
            self.wholes[name], self.pools[name] = whole, pool.detach()
            bits(view_of(pool, self.axes.get(name))).copy_(bits(tensor))
        names = trial.differentiable if training else ()
        self.leaves = {name: self.pools[name].requires_grad_() for name in names}

    def function(self):
        """From the pools to what the call returns."""
        function, constants, axes = self.trial.function, self.constants, self.axes
        return lambda pools: function({**constants, **views_of(pools, axes)})

    def assert_as_usual(self, returned):
        views = views_of(detached(self.pools), self.axes)
        results = self.trial.results(self.constants | views, returned)
        found = gradients(results, self.trial.grads(self.device), self.leaves)
        self.trial.assert_as_usual(self.device, results, views_of(found, self.axes) or None)
        for name, whole in self.wholes.items():
            fill_bytes(views[name], BLANK)
            blank = on(CPU, whole)
            fill_bytes(blank, BLANK)
            assert_same({name: whole}, {name: blank}, "around its view, the pool of ")


def view_of(pool, axis):
    return pool[1] if axis is None else pool.narrow(axis, MARGIN, pool.shape[axis] - 2 * MARGIN)


def views_of(pools, axes):
    return {name: view_of(pool, axes.get(name)) for name, pool in pools.items()}


def check_compiled(trials, device, view, *, dynamic, backend, training=True):
    """One graph holds them all. A dynamic one serves a second size without compiling again."""
    compiled = None
    for size in SIZES if dynamic else [None]:
        sized = [trial.with_tokens(size) if size else trial for trial in trials]
        pools = [Pools(trial, device, view, training) for trial in sized]
        stance = "fail_on_recompile" if compiled else "default"
        if not compiled:
            functions = [each.function() for each in pools]
            compiled = torch.compile(
                lambda inputs: [f(given) for f, given in zip(functions, inputs, strict=True)],  # noqa: B023
                fullgraph=True,
                dynamic=dynamic,
                backend=backend,
            )
        with (
            torch.compiler.set_stance(stance),
            # Otherwise sizes that happen to be equal are taken to be the same.
            torch.fx.experimental._config.patch(use_duck_shape=False),
        ):
            for each, returned in zip(pools, compiled([each.pools for each in pools]), strict=True):
                each.assert_as_usual(returned)


@every_trial(costly=True)
@pytest.mark.parametrize("dynamic", [slow(False), True], ids=["static", "dynamic"])
@pytest.mark.parametrize("view", ["slice", slow("item")])
def test_compiled_on_views_made_in_the_graph(device, trial, view, dynamic):
    check_compiled([trial], device, view, dynamic=dynamic, backend="aot_eager")


def test_inductor_on_one_graph_of_every_operator(device):
    check_compiled(
        first_trials(), device, "slice", dynamic=False, backend="inductor", training=False
    )


@pytest.mark.slow
@every_trial(lambda trial: trial.way in ways_of(trial.case)[:2])
@pytest.mark.parametrize(
    ("view", "dynamic"), [("slice", False), ("item", True)], ids=["slice-static", "item-dynamic"]
)
def test_inductor(device, trial, view, dynamic):
    check_compiled([trial], device, view, dynamic=dynamic, backend="inductor")


def undifferentiable(trial):
    args = trial.before
    floats = [n for n in trial.inputs if args[n].is_floating_point() and args[n].itemsize > 1]
    return [name for name in floats if name not in (*trial.differentiable, *trial.detached)]


@every_trial(lambda trial: is_main(trial) and undifferentiable(trial), costly=True)
def test_compiled_a_gradient_that_cannot_be_given_is_refused(device, trial):
    args, name = trial.arguments(device), undifferentiable(trial)[0]
    args[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name} requires a gradient"):
        torch.compile(trial.function, fullgraph=True, backend="aot_eager")(args)
