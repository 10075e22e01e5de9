"""Weight decay, a step in a CUDA graph, and `Combined` under transformers' `Trainer`."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import seamops
from seamops import EngramTable
from seamops.engram import (
    EngramLayer,
    _optimizer,
    hash_parameters,
    load_checkpoint,
    save_checkpoint,
)
from seamops.optim import SGD, Combined, RowWiseAdagrad, SparseAdam
from support import normal, refused


def filled(device="cpu", dtype=torch.float32):
    table = EngramTable(6, 8, device=device, dtype=dtype)
    table.write(normal((6, 8), dtype, device))
    return table


@pytest.mark.parametrize("kind", [SGD, RowWiseAdagrad, SparseAdam])
def test_weight_decay_shrinks_only_the_rows_that_are_stepped(device, kind):
    tables, ids = [filled(device), filled(device)], torch.tensor([1, 4, 1], device=device)
    start = tables[0].weight.clone()
    for table, decay in zip(tables, (0.0, 0.25), strict=True):
        optimiser = kind(table, lr=0.5, weight_decay=decay)
        table(ids).square().sum().backward()
        optimiser.step()
    shrunk = torch.zeros_like(start).index_copy(0, ids[:2], start[ids[:2]] / 8)
    assert_close(tables[1].weight, tables[0].weight - shrunk)
    with refused("weight_decay is -1, expected at least 0"):
        kind(tables[0], weight_decay=-1)


class Recording(TorchDispatchMode):
    """Stands for a capture on a CPU: it keeps the writes in place, and runs none of them."""

    def __init__(self):
        super().__init__()
        self.writes = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if not op._schema.is_mutable:
            return op(*args, **kwargs or {})
        self.writes.append(lambda: op(*args, **kwargs or {}))
        return args[0] if op._schema.returns else None

    def replay(self):
        for write in self.writes:
            write()


@pytest.mark.kernel
@pytest.mark.parametrize(("kind", "dtype"), [(SparseAdam, torch.float32), (SGD, torch.bfloat16)])
def test_replays_of_a_step_count_it_and_read_its_rate(kind, dtype, monkeypatch):
    tables = filled(dtype=dtype), filled(dtype=dtype)
    optimisers = [kind(table, lr=torch.tensor(0.01), weight_decay=0.1) for table in tables]
    for table, optimiser in zip(tables, optimisers, strict=True):
        table(torch.tensor([1, 4])).square().sum().backward()
        optimiser.step()
    early = copy.deepcopy(optimisers[0].state_dict())
    with monkeypatch.context() as patch, Recording() as graph:
        patch.setattr(_optimizer, "is_capturing", lambda _: True)
        optimisers[0].step()

    def step_both(step, rate):
        for optimiser, run in zip(optimisers, (step, optimisers[1].step), strict=True):
            optimiser.param_groups[0]["lr"].fill_(rate)
            run()
        assert torch.equal(tables[0].weight, tables[1].weight)

    for step, rate in ((graph.replay, 0.02), (optimisers[0].step, 0.01), (graph.replay, 0.03)):
        step_both(step, rate)
    assert optimisers[0].state_dict()["state"]["0"]["step"] == 4
    for optimiser in optimisers:
        optimiser.load_state_dict(early)
    step_both(graph.replay, 0.04)
    assert copy.deepcopy(optimisers[0]).state_dict()["state"]["0"]["step"] == 2


class Model(nn.Module):
    def __init__(self, device="cpu", **options):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.engram = EngramLayer(8, *hash_parameters([1], 3, 2, 10, 20)[0], 4, **options)
        nn.init.normal_(self.engram.table.weight)
        self.to(device)

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        logits = self.head(hidden + self.engram(hidden, input_ids))
        return {"loss": nn.functional.cross_entropy(logits.mT, labels)}


TOKENS = torch.arange(18).view(2, 9) ** 2 % 19
BATCH = {"input_ids": TOKENS[:, :-1], "labels": TOKENS[:, 1:]}
MAX_NORM = 0.1


def optimisers_of(model):
    dense = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    return dense, SparseAdam(model.engram.table, lr=0.1, eps=0.01, weight_decay=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_training_step_in_a_cuda_graph(dtype):
    models = [Model("cuda", dtype=dtype) for _ in range(2)]
    optimisers = [Combined(*optimisers_of(model), max_grad_norm=MAX_NORM) for model in models]
    batch = {name: tokens.cuda() for name, tokens in BATCH.items()}

    def step(index):
        models[index](**batch)["loss"].backward()
        optimisers[index].step()
        optimisers[index].zero_grad()

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(0)
    step(1)
    for _ in range(3):
        graph.replay()
        step(1)
    assert_close(models[0].state_dict(), models[1].state_dict())


def trained_by_trainer(folder, **options):
    model = Model()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        save_steps=2,
        max_grad_norm=0,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    dataset = [{name: tokens[row] for name, tokens in BATCH.items()} for row in range(2)]
    optimiser = Combined(*optimisers_of(model), max_grad_norm=MAX_NORM)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=dataset, optimizers=(optimiser, None)
    )
    trainer.train(**options)
    return model


@pytest.mark.filterwarnings("error:.*EngramTable")
def test_trainer_trains_clips_saves_and_resumes_the_table(tmp_path):
    model = Model()
    optimisers = optimisers_of(model)
    schedules = [transformers.get_linear_schedule_with_warmup(each, 0, 4) for each in optimisers]
    for _ in range(4):
        model(**BATCH)["loss"].backward()
        norm = seamops.optim.clip_grad_norm_(model.parameters(), model.engram.table, MAX_NORM)
        assert norm > 2 * MAX_NORM
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()

    whole = trained_by_trainer(tmp_path / "whole")
    assert_close(whole.state_dict(), model.state_dict())
    checkpoint = str(tmp_path / "whole/checkpoint-2")
    resumed = trained_by_trainer(tmp_path / "resumed", resume_from_checkpoint=checkpoint)
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_combined_optimisers_are_checkpointed_as_their_parts(tmp_path):
    model, loaded = Model(), Model()
    combined, parts = Combined(*optimisers_of(model)), optimisers_of(loaded)
    combined.step(lambda: model(**BATCH)["loss"].backward())
    save_checkpoint(tmp_path, model, [combined])
    load_checkpoint(tmp_path, loaded, parts)
    states = (
        each.state_dict()["optimizers"] for each in (Combined(*parts), copy.deepcopy(combined))
    )
    assert_close(*([part["state"] for part in state] for state in states))
    with refused("the state is of 0 combined optimisers, expected 2"):
        combined.load_state_dict(parts[0].state_dict())


def test_what_is_listed_twice_is_clipped_once():
    table, weight = seamops.EngramTable(4, 9), torch.zeros(16, requires_grad=True)
    (table(torch.tensor([1])).sum() + weight.sum()).backward()
    norms = [seamops.optim.clip_grad_norm_([weight] * n, [table] * n, 1.0).item() for n in (2, 1)]
    assert norms == pytest.approx([5, 1])


def test_combined_refuses_a_table_that_its_clipping_would_miss():
    dense, sparse = optimisers_of(Model())
    with refused("a table's optimiser inside a Combined"):
        Combined(dense, Combined(sparse))
    wrapper = torch.optim.SGD([torch.zeros(1)])
    wrapper.optimizer = sparse
    with refused("a table's optimiser inside a SGD"):
        Combined(dense, wrapper)


def test_combined_serves_schedulers_that_read_its_defaults_and_runs_its_hooks():
    combined, seen = Combined(*optimisers_of(Model())), []
    schedule = transformers.get_polynomial_decay_schedule_with_warmup(combined, 0, 2, lr_end=0)
    combined.step()
    schedule.step()
    assert [group["lr"] for group in combined.param_groups] == [0.25, 0.05]
    combined.register_state_dict_post_hook(lambda _, state: state | {"note": 1})
    combined.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["note"]))
    combined.load_state_dict(combined.state_dict())
    assert seen == [1]


def test_a_gradient_scaler_refuses_a_combined_table():
    model, scaler = Model(), torch.amp.GradScaler("cpu")
    combined = Combined(*optimisers_of(model))
    scaler.scale(model(**BATCH)["loss"]).backward()
    with refused("GradScaler cannot unscale a table's gradient"):
        scaler.step(combined)
