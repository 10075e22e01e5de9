"""The manual's figures are those of the results in docs/results."""

import importlib

import pytest

from support import ROOT


@pytest.fixture
def figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("figures")


def test_the_tables_are_current(figures):
    pages = figures.pages()
    assert {page.name for page in pages} == {
        "README.md", "performance.md", "transformers.md", "vllm.md"
    }  # fmt: skip
    for page, expected in pages.items():
        assert page.read_text("utf-8") == expected, "run `python scripts/figures.py`"


def test_the_charts_are_current(figures):
    for path, (_, results) in figures.CHARTS.items():
        assert figures.source_of(results) in path.read_text("utf-8"), path.name


def test_the_results_are_of_finished_runs_on_one_card(figures):
    records = [record for name in ("gpu", "layers", "sweep") for record in figures.records(name)]
    assert not any("problem" in record for record in records)
    (card,) = {record["device"] for record in records}
    engines = [engine for record in figures.records("vllm") for engine in record["engines"]]
    assert {engine["setting"].split(",")[0] for engine in engines} == {card}


@pytest.mark.parametrize(
    ("peer_us", "spread", "verdict"),
    [(103, 4, "tie"), (97, 4, "tie"), (103, 1, "1.03"), (97, 1, "0.97"), (100.5, 0, "tie")],
)
def test_a_margin_within_the_spread_is_a_tie(figures, peer_us, spread, verdict):
    us = {"seamops": 100, "eager": 900, "liger": peer_us}
    assert figures.figure_tables._verdict(us, dict.fromkeys(us, spread)) == verdict
