"""The description of an operator, from which its cases, tests and benchmark rows all follow.

A family is a folder of this package whose `operators.py` has a list `OPERATORS`. Each operator's
spec is `specs/<operator>.yaml` in that folder. docs/kit.md walks through a description.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import seamops
from seamops._kit import references
from seamops._kit.accuracy import Expected
from seamops._kit.bench.workload import Workload
from seamops._kit.cases.draw import Draw
from seamops._kit.cases.names import DTYPES, known

_KIT = Path(__file__).parent

Arguments = dict[str, Any]  # every field of the operator's signature
Judge = Callable[[Arguments, Arguments], None]
Pick = Callable[[int], Tensor]  # from a number of tokens to the indices of those to take
Batch = Callable[[Arguments, Pick], Arguments]

Float = Literal["float32", "float16", "bfloat16"]
AnyFloat = Literal[Float, "float64"]
Index = Literal["int32", "int64"]
Fp8 = Literal["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


class Impossible(Exception):  # noqa: N818
    """Options that do not go together."""


def require(condition: bool, reason: str) -> None:
    """For `describe`: leaves this combination of options out unless `condition` holds."""
    if not condition:
        raise Impossible(reason)


def _by_reference(before: Arguments, after: Arguments) -> None:
    """Stands for the judge that an operator's reference gives."""


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    # From options to arguments: `TensorSpec`s and JSON values. The first option counts the tokens.
    describe: Callable[..., Arguments]
    _: KW_ONLY

    # Inputs.
    # Valid values for the tensors that cannot hold just any, and for outputs that are read too.
    fill: Callable[[Arguments, Draw], dict[str, Tensor]] = lambda *_: {}
    # Fills in the tensors that hold addresses, and returns for each what it points to.
    link: Callable[[Arguments], dict[str, object]] = lambda _: {}
    # The options of a few small cases, one for each path, on which every rule is tested. The
    # costly tests take only the first, whose results must have no unspecified part.
    samples: Sequence[Mapping[str, Any]] = ({},)
    # The tensors that a call on a GPU may have in pinned memory.
    on_host: Sequence[str] = ()

    # The Python function, which gets the arguments that it has parameters for. It is
    # `seamops.<name>`, unless it has another name.
    function_name: str = ""
    # Its other parameters, and those that are not the argument as it is: pairs, objects, sizes.
    parameters: Callable[[Arguments], dict[str, Any]] = lambda _: {}
    # The arguments that it has no parameter for.
    internal: Sequence[str] = ()
    # The outputs that it returns, in order, however they are nested. By default it is all of them.
    returns: Sequence[str] | None = None

    # Results.
    # The function in plain PyTorch: see `references.run`. Gradients are held to its autograd.
    reference: Callable[..., Any] | None = None
    # Given the arguments before and after a call, raises `Mismatch` for a wrong result. It zeroes
    # what the contract leaves unspecified, so that two runs can be compared.
    judge: Judge = _by_reference
    # The inputs that the function gives a gradient, when it is given no output.
    differentiable: Sequence[str] = ()
    # The inputs that only choose among results. The function lets them require a gradient.
    detached: Sequence[str] = ()
    # What the gradients may be, given the arguments after the call and the outputs' gradients.
    # It is for terms that cancel in ways which the reference's autograd does not show.
    gradients: Callable[[Arguments, dict[str, Tensor]], dict[str, Expected]] | None = None
    # Cuts every per-token tensor down to the picked tokens, to test that a token has the same bits
    # in any batch (rule 9 of docs/rules.md). None is for results that depend on the whole batch.
    batch: Batch | None

    # Speed.
    # For the floor: the bytes that move, of each tensor that is not read or written whole and once.
    moved: Callable[[Arguments], dict[str, int]] = lambda _: {}
    workloads: Callable[[torch.device], list[Workload]] = lambda _: []

    # Only a plugin's operator has these.
    spec: Path | None = None
    is_plugin: bool = False

    def __post_init__(self) -> None:
        needs_autograd = self.differentiable and self.gradients is None
        if self.reference is None and (self.judge is _by_reference or needs_autograd):
            raise ValueError(f"{self.name} has no reference to hold its results or gradients to")
        if self.judge is _by_reference:
            object.__setattr__(self, "judge", functools.partial(references.judge, self))

    @functools.cached_property
    def _schema(self) -> dict[str, Any]:
        arguments = [] if self.is_plugin else self.stock_kernel._schema.arguments
        return {argument.name: argument for argument in arguments}

    @property
    def stock_kernel(self) -> Any:
        return getattr(torch.ops.seamops, self.name).default

    @property
    def function(self) -> Callable[..., Any] | None:
        return None if self.is_plugin else getattr(seamops, self.function_name or self.name, None)

    @property
    def defaults(self) -> Arguments:
        return {name: argument.default_value for name, argument in self._schema.items()}

    @property
    def outputs(self) -> list[str]:
        return [name for name, argument in self._schema.items() if argument.is_write]

    @property
    def returned(self) -> Sequence[str]:
        return self.outputs if self.returns is None else self.returns

    def keywords(self, *, with_outputs: bool = False) -> Callable[[Arguments], dict[str, Any]]:
        """From arguments to the function's keywords, in a way that `torch.compile` can trace."""
        assert self.function is not None
        parameters = self.parameters
        names = [
            name
            for name in inspect.signature(self.function).parameters
            if with_outputs or name not in self.returned
        ]

        def convert(args: Arguments) -> dict[str, Any]:
            given = {**args, **parameters(args)}
            return {name: given[name] for name in names if name in given}

        return convert

    def named(self, result: Any, args: Arguments) -> dict[str, Tensor]:
        """The tensors in the function's result, under the names of the outputs that they are."""
        tensors = [leaf for leaf in tree_leaves(result) if leaf is not None]
        names = [name for name in self.returned if args[name] is not None]
        return dict(zip(names, tensors, strict=True))

    def differentiable_in(self, args: Arguments) -> list[str]:
        """A call that reads or writes quantised values has no gradient."""
        tensors = {name: value for name, value in args.items() if isinstance(value, Tensor)}
        if any(value.itemsize == 1 for value in tensors.values()):
            return []
        return [n for n in self.differentiable if n in tensors and tensors[n].is_floating_point()]

    def bytes_moved(self, args: Arguments) -> int:
        whole = {name: value.nbytes for name, value in args.items() if isinstance(value, Tensor)}
        return sum((whole | self.moved(args)).values())

    def without_defaults(self, arguments: Arguments) -> Arguments:
        if not self.is_plugin:
            named = {
                known(name, self._schema, f"argument of {self.name}"): value
                for name, value in arguments.items()
            }
            arguments = {name: named[name] for name in self._schema if name in named}
        defaults = self.defaults
        # By their text, since -0.0 is not the default 0.0.
        return {
            name: value
            for name, value in arguments.items()
            if repr(value) != repr(defaults.get(name))
        }

    def from_json(self, name: str, value: Any) -> Any:
        kind = str(self._schema[name].real_type) if name in self._schema else ""
        if isinstance(value, str) and "ScalarType" in kind:
            return DTYPES[known(value, DTYPES, "dtype")]
        return float(value) if value in ("inf", "-inf", "nan") else value


from_plugins: dict[str, Operator] = {}


@functools.cache
def families() -> list[str]:
    return sorted(path.parent.name for path in _KIT.glob("*/operators.py"))


def of_family(family: str) -> list[Operator]:
    return list(importlib.import_module(f"{__package__}.{family}.operators").OPERATORS)


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in _KIT.glob("*/specs/*.yaml")}


@functools.cache
def built_in() -> dict[str, Operator]:
    return {operator.name: operator for family in families() for operator in of_family(family)}


def names() -> list[str]:
    return [*built_in(), *from_plugins]


def find(name: str) -> Operator:
    every = built_in() | from_plugins
    return every.get(name) or every[known(name, every, "operator")]
