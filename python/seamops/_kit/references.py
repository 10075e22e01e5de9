"""Runs an operator's reference in float64 and in fp32, and holds results and gradients to it."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from seamops._kit import accuracy
from seamops._kit.accuracy import Expected

if TYPE_CHECKING:
    from seamops._kit.operators import Operator

Arguments = dict[str, Any]
Convert = Callable[[Tensor], Tensor]

_ROUNDINGS = 4


def named_by(function: Callable[..., Any], args: Arguments) -> Arguments:
    """The arguments that `function` has parameters for."""
    return {
        name: args.get(name)
        for name, parameter in inspect.signature(function).parameters.items()
        if name in args
        or (parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD)
    }


def run(operator: "Operator", args: Arguments, converted: Arguments) -> dict[str, Tensor]:
    """The reference's results, by the names of the outputs.

    A reference takes, by name, any of the Python function's parameters and of the operator's
    arguments, with their floats converted. It may also take `unconverted`, the arguments in their
    own dtypes. It returns what the function returns, or a dict by the names of the outputs.
    """
    assert operator.reference is not None
    # An object among the parameters is made from the true dtypes, and keeps its own tensors.
    twins = {id(value): converted[name] for name, value in args.items()}
    parameters = tree_map_only(Tensor, lambda t: twins.get(id(t), t), operator.parameters(args))
    given = {"unconverted": args} | converted | parameters
    result = operator.reference(**named_by(operator.reference, given))
    if isinstance(result, dict) and result:
        return result
    if operator.is_plugin:
        raise TypeError("a reference returns a dict, from each output's name to its values")
    return operator.named(result, args)


def expect(operator: "Operator", args: Arguments) -> dict[str, Expected]:
    """What each of the reference's results may be, for a judge that stores them in its own way."""
    exact, plain = (run(operator, args, _converted(args, to)) for to in (_to_float64, _to_float32))
    return {
        name: _beside(values, plain[name], _sizes(values))
        if values.is_floating_point()
        else Expected(values, torch.zeros(()), torch.zeros(()), [values], is_copy=True)
        for name, values in exact.items()
    }


def judge(operator: "Operator", before: Arguments, after: Arguments) -> None:
    """Floats may be rounded once, as rule 2 of docs/rules.md says. Integers must be exact."""
    for name, expected in expect(operator, before).items():
        if expected.is_copy:
            accuracy.check_same_bits(name, after[name], expected.plain[0].to(after[name].dtype))
        else:
            accuracy.check_rounded(name, after[name], expected)


def expect_gradients(
    operator: "Operator", args: Arguments, grads: dict[str, Tensor], inputs: Collection[str]
) -> dict[str, Expected]:
    """What the gradients of `inputs` may be, given `grads` for the outputs that it names.

    `args` are those after the call.
    """
    if operator.gradients is not None:
        return operator.gradients(args, grads)

    @torch.enable_grad()
    def gradients(convert: Convert) -> tuple[Tensor, ...]:
        converted = _converted(args, convert)
        leaves = [converted[name].requires_grad_() for name in inputs]
        results = run(operator, args, converted)
        total = torch.stack([(results[name] * convert(grads[name])).sum() for name in grads]).sum()
        return torch.autograd.grad(total, leaves, materialize_grads=True)

    def expected(exact: Tensor, plain: Tensor, magnitudes: Tensor) -> Expected:
        # Where the terms of a sum cancel, their size shows in the gradient at the magnitudes.
        return _beside(exact, plain, torch.maximum(_sizes(exact), _sizes(magnitudes)))

    runs = map(gradients, (_to_float64, _to_float32, lambda tensor: _to_float64(tensor).abs()))
    return dict(zip(inputs, map(expected, *runs), strict=True))


def expect_each(function: Callable[..., Tensor], args: Arguments, terms: Tensor) -> Expected:
    """For a short formula, each of whose elements is within a few fp32 ulps of its `terms`."""
    given = named_by(function, args)
    exact, plain = (function(**_converted(given, to)) for to in (_to_float64, _to_float32))
    # Even a zero may change its sign, with that of a factor which cancels.
    either_sign = (exact.signbit() != plain.signbit()).double() * 2.0**-200
    return Expected(exact, _ROUNDINGS * accuracy.FP32_ULP * terms + either_sign, terms, [plain])


def expect_each_gradient(
    function: Callable[..., Any], args: Arguments, grads: Sequence[Tensor], terms: dict[str, Tensor]
) -> dict[str, Expected]:
    """As `expect_each`, for the gradients by autograd of the arguments that `terms` names.

    An argument with fewer elements than the largest is taken for a weight. Its gradient is a sum
    over the rows, and is allowed more roundings.
    """

    @torch.enable_grad()
    def gradients(convert: Convert) -> tuple[Tensor, ...]:
        given = _converted(named_by(function, args), convert)
        leaves = [given[name].requires_grad_() for name in terms]
        return torch.autograd.grad(function(**given), leaves, list(map(convert, grads)))

    def expected(exact: Tensor, plain: Tensor, sizes: Tensor) -> Expected:
        summed = grads[0].numel() // max(exact.shape[-1], 1) if exact.numel() < most else 0
        return Expected.sum_of(exact, plain, sizes, _ROUNDINGS**2 + summed)

    most = max(sizes.numel() for sizes in terms.values())
    found = map(expected, gradients(_to_float64), gradients(_to_float32), terms.values())
    return dict(zip(terms, found, strict=True))


def judge_backward(after: Arguments, expected: dict[str, Expected]) -> None:
    """For a backward op, which writes each `grad_<input>` that is not None."""
    for name, each in expected.items():
        if after[f"grad_{name}"] is not None:
            accuracy.check_rounded(f"grad_{name}", after[f"grad_{name}"], each)


@torch.enable_grad()
def size_of(function: Convert, x: Tensor, terms: Tensor | None = None) -> Tensor:
    """An elementwise function's magnitude, plus how far an error in x's `terms` moves it.

    What falls below fp32's normal range may be lost whole.
    """
    x = x.detach().clone().requires_grad_()
    y = function(x)
    (slope,) = torch.autograd.grad(y, x, torch.ones_like(y))
    moved = _sizes(slope * (x if terms is None else terms))
    return (_sizes(y) + moved + _sizes(x) * 2.0**-103 + 2.0**-103).detach()


def in_float64(args: Arguments) -> Arguments:
    return _converted(args, _to_float64)


def _to_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float64, copy=True)


def _to_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, copy=True)


def _converted(args: Arguments, convert: Convert) -> Arguments:
    return {
        name: convert(value) if isinstance(value, Tensor) and accuracy.is_real(value) else value
        for name, value in args.items()
    }


def _sizes(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0.0, 0.0)


def _beside(exact: Tensor, plain: Tensor, terms: Tensor) -> Expected:
    """For a formula whose roundings are not counted.

    Any element may then be a few times as far from `exact` as fp32 PyTorch's worst one is.
    """
    apart = _sizes(plain - exact) + accuracy.FP32_ULP * terms
    slack = 8 * apart.max() if apart.numel() else apart
    return Expected(exact, slack.expand_as(exact), terms, [plain])
