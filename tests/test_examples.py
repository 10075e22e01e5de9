"""Each example runs as a user would run it. They fail by themselves on a wrong result."""

import math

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


def test_expert_parallel(device):
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    )
    output = run_python(*torchrun, "examples/expert_parallel.py", "--device", device.type)
    assert output.count("of one rank's") == 2


def test_the_recommender_learns_from_the_history(device):
    last_loss = float(run_python("examples/recommender.py", "--device", device.type).split()[-1])
    assert last_loss < 0.7 * math.log(4)  # a guess among the four strides gives log(4)
