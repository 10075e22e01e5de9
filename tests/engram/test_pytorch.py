"""The Engram operators under autograd, streams, graphs and the compiler."""

import pytest
import torch

import seamops
from seamops._kit.engram.verify import verify_fetch, verify_grad, verify_hash
from seamops._kit.gradients import differentiate
from support import assert_compiles_once, assert_same_bits, in_a_graph, normal, on_a_busy_stream

OPS = torch.ops.seamops


def arguments(device, length=6):
    ((multipliers, sizes),) = seamops.engram.hash_parameters([1], 3, 4, 20, 50)
    hashing = {"multipliers": multipliers.to(device), "table_sizes": sizes.to(device)}
    hashing["tokens"] = torch.randint(50, (5, length), device=device)
    ids, rows = seamops.ngram_hash(**hashing), int(sizes.sum())
    fetch = {"table": normal((rows, 16), torch.float32, device), "ids": ids}
    return (
        hashing,
        fetch,
        {"grad": normal((*ids.shape, 16), torch.float32, device), "ids": ids, "num_rows": rows},
    )


def test_calls_with_no_gradient_say_so(device):
    _, fetch, grad = arguments(device)
    fetch["table"].requires_grad_()
    with pytest.raises(RuntimeError, match="table requires a gradient"):
        seamops.embedding_fetch(**fetch, out=grad["grad"])
    grad["grad"].requires_grad_()
    with pytest.raises(RuntimeError, match="grad requires a gradient"):
        seamops.embedding_grad(**grad)


def test_opcheck(device):
    hashing, fetch, grad = arguments(device)
    torch.library.opcheck(OPS.ngram_hash.default, (), hashing | {"out": fetch["ids"].clone()})
    torch.library.opcheck(OPS.embedding_fetch.default, (), fetch | {"out": grad["grad"]})
    grad_rows, row_ids, count = seamops.embedding_grad(**grad)
    results = {"grad_rows": grad_rows.zero_(), "row_ids": row_ids, "count": count}
    torch.library.opcheck(OPS.embedding_grad.default, (), grad | results)
    torch.library.opcheck(
        OPS.embedding_update.default, (fetch["table"], grad_rows, row_ids), {"lr": 0.1}
    )


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [on_a_busy_stream, in_a_graph])
def test_on_streams_and_in_graphs(wrap):
    hashing, fetch, grad = arguments("cuda", 600)
    verify_hash(hashing, wrap(seamops.ngram_hash, "tokens"))
    verify_fetch(fetch, wrap(seamops.embedding_fetch, "ids"))
    verify_grad(grad, wrap(seamops.embedding_grad, "ids"))


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    def test_hash_and_fetch_train_at_every_size(self, device):
        def lookup(table, **hashing):
            return seamops.embedding_fetch(table, seamops.ngram_hash(**hashing))

        def check(compiled, length):
            hashing, fetch, grad = arguments(device, length)
            args = hashing | {"table": fetch["table"]}
            assert_same_bits(
                differentiate(compiled, args, grad["grad"]),
                differentiate(lookup, args, grad["grad"]),
            )

        assert_compiles_once(lookup, check)

    def test_a_model_with_a_table_still_trains(self, device):
        table = seamops.EngramTable(5, 4, device=device)
        ids = torch.tensor([1, 1], device=device)
        torch.compile(lambda: table(ids).sum(), backend="eager")().backward()
        seamops.optim.SGD(table, lr=1).step()
        torch.compiler.reset()
        with torch.no_grad():
            assert (
                torch.compile(table, fullgraph=True, backend="eager")(ids).tolist()
                == [[-2] * 4] * 2
            )
