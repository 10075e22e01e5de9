"""The other tests run on the widest CPU instruction set. These run them on the rest."""

import pytest

import seamops
from support import run_python

CPU = seamops.info()["cpu"]


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_kernels_on(isa):
    if isa not in CPU["available"]:
        pytest.skip(f"this processor has no {isa}")
    assert f"CPU: {isa} " in run_python("-m", "seamops", "info", SEAMOPS_CPU_ISA=isa)
    if isa != CPU["isa"]:
        selection = "kernel and not gpu and not large"
        run_python("-m", "pytest", "-x", "-q", "-m", selection, SEAMOPS_CPU_ISA=isa)
