"""The `seamops` command."""

import json

import pytest

import seamops
from seamops._kit.cli import main

SMALL = ["bench", "attention", "--only", "bf16 T=1", "--skip", "compile"]


def test_info(capsys):
    assert main(["info"]) == 0
    assert f"CPU: {seamops.info()['cpu']['isa']}" in capsys.readouterr().out
    assert main(["info", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == seamops.info()


def test_bench_prints_a_table_and_writes_json(device, capsys, tmp_path):
    path = tmp_path / "results.json"
    assert main([*SMALL, "--device", device.type, "--json", str(path)]) == 0
    assert "64/8 bf16 T=1" in capsys.readouterr().out
    results = json.loads(path.read_text())
    (row,) = results["rows"]
    assert results["format_version"] == 1
    assert {"seamops", "eager"} <= row["us"].keys()
    assert row["floor_bytes"] == 2 * 80 * 256 + 2 * 256 + 512 + 2 * 8


def test_json_on_standard_output_is_alone_there(capsys):
    assert main([*SMALL, "--device", "cpu", "--skip", "eager", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--only", "nothing"], "no workload has 'nothing'"),
        (["--device", "cuda:99"], "cannot run on cuda:99"),
        (["--json", "/nonexistent/results.json"], "/nonexistent/results.json"),
    ],
)
def test_bench_names_a_bad_option(capsys, options, message):
    assert main(["bench", *options]) == 1
    assert message in capsys.readouterr().err
