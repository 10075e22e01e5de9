"""Each example runs as a user would run it. They fail by themselves on a wrong result."""

import pytest

from support import run_python


def test_paged_decoding(device):
    output = run_python("examples/paged_decoding.py", "--device", device.type)
    assert output.count("of unpaged attention's") == 2


def test_the_demo_says_when_it_has_no_model(device, tmp_path):
    options = "--model", tmp_path / "absent", "--tokens", 3, "--device", device.type
    output = run_python("examples/demo.py", *options)
    assert "with random weights" in output
    assert "replaced 30 modules" in output
    assert "They agree on all 3 tokens" in output


@pytest.mark.slow
def test_the_demo(device):
    assert "They agree on all 48 tokens" in run_python("examples/demo.py", "--device", device.type)
