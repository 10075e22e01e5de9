"""What the kit knows of each operator. A family lists its own in `<family>/operators.py`."""

import functools
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from seamops import _kit
from seamops._kit.cases.draw import Draw
from seamops._kit.cases.names import DTYPES, known

Arguments = dict[str, Any]  # every field of the operator's signature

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


@dataclass(frozen=True)
class Operator:
    name: str
    # From options to arguments: `TensorSpec`s and JSON values.
    describe: Callable[..., Arguments]
    # Given the arguments before and after a call, on the CPU, raises `Mismatch` for a wrong result.
    # It zeroes what the contract leaves unspecified, so that two runs can be compared.
    judge: Callable[[Arguments, Arguments], None]
    # Valid values for the tensors that cannot hold just any.
    fill: Callable[[Arguments, Draw], dict[str, torch.Tensor]] = lambda *_: {}
    # For the floor: the bytes that move, of each tensor that is not read or written whole and once.
    moved: Callable[[Arguments], dict[str, int]] = lambda _: {}
    # Fills in the tensors that hold addresses, and returns for each what it points to.
    link: Callable[[Arguments], dict[str, object]] = lambda _: {}
    # Only a plugin's operator has these.
    spec: Path | None = None
    is_plugin: bool = False

    @functools.cached_property
    def _schema(self) -> dict[str, Any]:
        arguments = [] if self.is_plugin else self.stock_kernel._schema.arguments
        return {argument.name: argument for argument in arguments}

    @property
    def stock_kernel(self) -> Any:
        return getattr(torch.ops.seamops, self.name).default

    @property
    def defaults(self) -> Arguments:
        return {name: argument.default_value for name, argument in self._schema.items()}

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
    packages = [module.name for module in pkgutil.iter_modules(_kit.__path__) if module.ispkg]
    return [
        name for name in packages if importlib.util.find_spec(f"{_kit.__name__}.{name}.workloads")
    ]


def of_family(family: str) -> list[Operator]:
    return list(importlib.import_module(f"{_kit.__name__}.{family}.operators").OPERATORS)


@functools.cache
def built_in() -> dict[str, Operator]:
    return {operator.name: operator for family in families() for operator in of_family(family)}


def names() -> list[str]:
    return [*built_in(), *from_plugins]


def find(name: str) -> Operator:
    every = built_in() | from_plugins
    return every.get(name) or every[known(name, every, "operator")]
