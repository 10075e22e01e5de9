"""Writes the kit's small cases into the folder that is named, for the fuzzer to start from."""

import sys
from pathlib import Path

from encoding import OPERATORS, EncodedCall
from seamops import kit
from seamops._kit import operators
from seamops._kit.run.memory import Memory

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for name in OPERATORS:
    small = [case for case in kit.cases(name) if all(t.span < 2**16 for t in case.tensors.values())]
    assert small, f"{name} has no small case"
    for case in small:
        call = EncodedCall(name, Memory.made(case, operators.find(name), {}).args)
        (folder / f"{name}-{case.id}").write_bytes(call.to_bytes(float_bytes=16))
