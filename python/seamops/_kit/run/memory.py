"""A case's tensors, laid out as it describes them, between guard bands."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from seamops._kit.accuracy import Mismatch, bits
from seamops._kit.cases.case import Case, TensorSpec
from seamops._kit.cases.draw import Draw, rounded
from seamops._kit.cases.names import DTYPES
from seamops._kit.formats import packed_padding
from seamops._kit.operators import Arguments, Operator

_GUARD_BYTES = 4096
_CHUNK_BYTES = 2**28
# The fill of every byte that no input covers, so that a stray read shows. As a float, 0xFF bytes
# are a NaN. As an index they would be -1, which is valid, so other dtypes get 0xA5.
_FLOAT_POISON, _OTHER_POISON = 0xFF, 0xA5


@dataclass
class Memory:
    case: Case
    operator: Operator
    storages: dict[str, Tensor]  # bytes, under the name of the argument that owns them
    filled: set[str] = field(default_factory=set)  # the tensors that the operator gave values

    @staticmethod
    def made(case: Case, operator: Operator, saved: dict[str, Tensor]) -> "Memory":
        """On the CPU. An input has its `saved` values, or else seeded and valid ones."""
        sizes: dict[str, int] = {}
        storages = {}
        for name, spec in case.tensors.items():
            sizes[spec.storage or name] = max(
                sizes.get(spec.storage or name, 0), spec.offset + spec.span
            )
        for name, spec in case.tensors.items():
            if (owner := spec.storage or name) not in storages:
                poison = _FLOAT_POISON if DTYPES[spec.dtype].is_floating_point else _OTHER_POISON
                storages[owner] = torch.full(
                    [sizes[owner] + 2 * _GUARD_BYTES], poison, dtype=torch.uint8
                )
        memory = Memory(case, operator, storages)
        memory._fill(saved)
        return memory

    @property
    def args(self) -> Arguments:
        return self.operator.defaults | {
            name: _view(self.storages[value.storage or name], value)
            if isinstance(value, TensorSpec)
            else self.operator.from_json(name, value)
            for name, value in self.case.arguments.items()
        }

    @property
    def written(self) -> set[str]:
        """The storages that hold an output."""
        return {spec.storage or name for name, spec in self.case.tensors.items() if spec.written}

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.storages.values()))

    def to(self, device: torch.device) -> "Memory":
        on_host = {spec.storage or name for name, spec in self.case.tensors.items() if spec.on_host}
        return self.replacing(
            {
                name: storage.pin_memory()
                if name in on_host and device.type == "cuda"
                else storage.to(device, copy=True)
                for name, storage in self.storages.items()
            }
        )

    def replacing(self, storages: dict[str, Tensor]) -> "Memory":
        return Memory(self.case, self.operator, self.storages | storages)

    def expect_untouched(self, owner: str, now: Tensor) -> None:
        """`now` is that storage after a call, and may differ from this one only in its outputs."""
        specs = {
            name: spec
            for name, spec in self.case.tensors.items()
            if (spec.storage or name) == owner
        }
        if outputs := {name: spec for name, spec in specs.items() if spec.written}:
            now = now.to("cpu", copy=True)
            is_packed = self.case.arguments.get("quantization_scale_layout") == "packed"
            for name, spec in outputs.items():
                new, old = _view(now, spec), _view(self.storages[owner], spec)
                _assign(new, old)
                if is_packed and name == "out_scales":  # their padding is part of the result
                    packed_padding(new).copy_(packed_padding(old))
        for start in range(0, len(now), _CHUNK_BYTES):
            old, new = (
                storage[start : start + _CHUNK_BYTES].cpu()
                for storage in (self.storages[owner], now)
            )
            if not torch.equal(old, new):
                raise Mismatch(
                    _stray_write(specs, start + int((old != new).byte().argmax()) - _GUARD_BYTES)
                )

    def _fill(self, saved: dict[str, Tensor]) -> None:
        args, case = self.args, self.case
        valid = self.operator.fill(args, Draw(case.seed, case.values))
        self.filled = set(valid)
        indices = [name for name in valid if case.tensors[name].dtype in ("int32", "int64")]
        if not all(name in saved for name in indices):  # they are valid only together
            saved = {name: values for name, values in saved.items() if name not in indices}
        for name, spec in case.tensors.items():
            if name in saved or name in valid:
                _assign(
                    args[name],
                    saved[name] if name in saved else rounded(valid[name], args[name].dtype),
                )
            elif not spec.written:
                _assign(
                    args[name],
                    Draw(case.seed, case.values, name).data(args[name].dtype, spec.shape),
                )


def _view(storage: Tensor, spec: TensorSpec) -> Tensor:
    empty = torch.empty(0, dtype=DTYPES[spec.dtype], device=storage.device)
    return empty.set_(
        storage.untyped_storage(),
        (_GUARD_BYTES + spec.offset) // spec.itemsize,
        spec.shape,
        spec.steps,
    )


def _assign(target: Tensor, values: Tensor) -> None:
    """An expanded axis takes its first values."""
    first = tuple(slice(0, 1 if step == 0 else None) for step in target.stride())
    bits(target[first]).copy_(bits(values[first]))


def _stray_write(specs: dict[str, TensorSpec], place: int) -> str:
    name, spec = min(
        specs.items(),
        key=lambda item: max(item[1].offset - place, place - item[1].offset - item[1].span),
    )
    if place < spec.offset:
        return f"it wrote {spec.offset - place} bytes before the start of {name}"
    if place >= spec.offset + spec.span:
        return f"it wrote past the end of {name}, at byte {place - spec.offset} of {spec.span}"
    what = f"between the elements of {name}" if spec.written else f"into {name}, which is an input"
    return f"it wrote {what}, at byte {place - spec.offset}"
