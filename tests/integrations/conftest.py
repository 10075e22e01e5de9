import pytest


@pytest.fixture
def grouped_experts(monkeypatch):
    """Outside bf16, a GPU would give so few tokens to every expert, and route none of them."""
    monkeypatch.setattr("seamops.transformers._experts._grouped_matmul_syncs", lambda _: False)


@pytest.fixture
def no_warning_yet(monkeypatch):
    """As in a new process, where each fall-back is still to be warned of."""
    monkeypatch.setattr("seamops.transformers._support._warned", set())
