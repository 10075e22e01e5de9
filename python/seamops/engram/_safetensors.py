"""Reads one rank's rows of a table from safetensors files."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

from safetensors import safe_open
from torch import Tensor

from seamops.engram._shard import Sharding

Path = str | os.PathLike[str]
_ELEMENTS_AT_ONCE = 2**26


def own_parts(
    paths: Path | Sequence[Path], key: str, scales_key: str | None, sharding: Sharding
) -> Iterator[tuple[int, Tensor, Tensor | None]]:
    """Yields a first row, rows from there, and their scales.

    Every file is checked before the first.
    """
    files = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    sources = [
        [_open(path, name) for name in (key, scales_key) if name is not None] for path in files
    ]
    shapes = [source[0].get_shape() for source in sources]
    if (
        any(len(shape) != 2 or shape[1] != shapes[0][1] for shape in shapes)
        or sum(shape[0] for shape in shapes) != sharding.num_rows
    ):
        raise RuntimeError(
            f"EngramTable: {key} has shapes {shapes}, expected {sharding.num_rows} "
            "rows in all, of one width"
        )

    offset = 0
    for (rows, *scales), (count, width) in zip(sources, shapes, strict=True):
        step = math.ceil(_ELEMENTS_AT_ONCE / max(width, 1))
        stop = min(sharding.rows.stop - offset, count)
        for first in range(max(sharding.rows.start - offset, 0), stop, step):
            part = slice(first, min(first + step, stop))
            yield offset + first, rows[part], scales[0][part] if scales else None
        offset += count


def _open(path: Path, key: str) -> Any:
    try:
        return safe_open(os.fspath(path), "pt").get_slice(key)
    except Exception as error:
        raise RuntimeError(f"EngramTable: cannot read {key} from {path}: {error}") from error
