"""Loads the compiled library, which registers `torch.ops.seamops`."""

import sys
from pathlib import Path

import torch


def _find_binding() -> Path:
    # An editable install keeps the sources and the compiled files in different folders.
    folders = [Path(folder) / "lib" for folder in sys.modules["seamops"].__path__]
    for folder in folders:
        if (binding := folder / "libseamops_torch.so").exists():
            return binding
    raise ImportError(
        f"seamops' compiled library is not in {', '.join(map(str, folders))}: "
        "build it with `pip install .` or `make install`"
    )


BINDING = _find_binding()
torch.ops.load_library(str(BINDING))
ops = torch.ops.seamops
