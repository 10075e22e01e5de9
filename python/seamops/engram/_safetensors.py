"""Reads one rank's rows of a table from safetensors files."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from safetensors import safe_open
from torch import Tensor

from seamops.engram._shard import Sharding

Path = str | os.PathLike[str]
Keys = str | Sequence[str]
_ELEMENTS_AT_ONCE = 2**26


def own_parts(
    paths: Path | Sequence[Path],
    key: Keys,
    scales_key: Keys | None,
    sharding: Sharding,
    *,
    padded: bool,
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Yields a first row, rows from there, and their scales.

    Every file is checked before the first.
    """
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    files = [(os.fspath(path), _open(path, key)) for path in listed]
    rows = _find(files, key)
    scales = None if scales_key is None else _find(files, scales_key)
    shapes = [part.get_shape() for part in rows]
    _expect_table(key, shapes, sharding.num_rows, padded)
    if scales is not None:
        scale_shapes = [part.get_shape() for part in scales]
        if scale_shapes != [[count, *scale_shapes[0][-1:]] for count, _ in shapes]:
            raise RuntimeError(
                f"EngramTable: {scales_key} has shapes {scale_shapes}, expected the rows of "
                f"{shapes}, of one width"
            )

    offset = 0
    for index, (count, width) in enumerate(shapes):
        step = math.ceil(_ELEMENTS_AT_ONCE / max(width, 1))
        stop = min(sharding.rows.stop - offset, count)
        for first in range(max(sharding.rows.start - offset, 0), stop, step):
            part = slice(first, min(first + step, stop))
            yield offset + first, rows[index][part], scales[index][part] if scales else None
        offset += count


def _expect_table(key: Keys, shapes: list[list[int]], num_rows: int, padded: bool) -> None:
    is_table = all(len(shape) == 2 and shape[1] == shapes[0][1] for shape in shapes)
    total = sum(shape[0] for shape in shapes) if is_table else -1
    # Spare rows are padding if they round the size up to a multiple of a power of two. Any others
    # more likely mean a larger table, such as another layer's.
    is_rounded_up = total - num_rows < total & -total
    if total != num_rows and not (total > num_rows and (padded or is_rounded_up)):
        advice = "; if the last ones are padding, pass padded=True" if total > num_rows else ""
        raise RuntimeError(
            f"EngramTable: {key} has shapes {shapes}, expected {num_rows} rows in all, "
            f"of one width{advice}"
        )


def _find(files: list[tuple[str, Any]], key: Keys) -> list[Any]:
    """The parts of a tensor in the order of their keys, and under one key in that of the files."""
    holders: dict[str, list[Any]] = {}
    for _, file in files:
        for name in file.keys():  # noqa: SIM118, as it is no dict
            holders.setdefault(name, []).append(file)
    names = [key] if isinstance(key, str) else list(key)
    if isinstance(key, str) and "*" in key and key not in holders:
        pattern = re.compile(re.escape(key).replace(r"\*", r"(\d+)", 1))
        numbered = {int(found[1]): name for name in holders if (found := pattern.fullmatch(name))}
        numbers = range(min([*numbered, 1]) if numbered else 0, max(numbered, default=0) + 1)
        names = [numbered.get(number, key.replace("*", str(number))) for number in numbers]
    for name in names or [""]:
        if name not in holders:
            where = ", ".join(path for path, _ in files)
            raise RuntimeError(f"EngramTable: cannot read {name} from {where}: it is not there")
    return [file.get_slice(name) for name in names for file in holders[name]]


def _open(path: Path, key: Keys) -> Any:
    try:
        return safe_open(os.fspath(path), "pt")
    except Exception as error:
        raise RuntimeError(f"EngramTable: cannot read {key} from {path}: {error}") from error
