"""Optimisers come back as they were saved, matched by name."""

import functools
import warnings

import pytest
import torch
from checkpoints.common import (
    Model,
    assert_same,
    optimisers_of,
    state_of,
    train,
    trained,
)
from torch import nn

import seamops
from seamops import EngramTable
from seamops.engram import load_checkpoint, save_checkpoint
from support import refused

pytestmark = pytest.mark.filterwarnings("error:(load|save)_checkpoint")


DENSE = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.SparseAdam)
}
DENSE |= {
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "fused": functools.partial(torch.optim.Adam, fused=True),
    "tensor lr": lambda weights, lr: torch.optim.Adam(weights, torch.tensor(lr), foreach=False),
    "LBFGS": functools.partial(torch.optim.LBFGS, max_iter=3),
}


@pytest.mark.parametrize("kind", DENSE.values(), ids=DENSE)
@pytest.mark.parametrize(("saved_after", "loaded_after"), [(0, 1), (2, 0), (2, 1)])
def test_every_optimiser_resumes_exactly(device, tmp_path, kind, saved_after, loaded_after):
    def run(model, optimiser, steps):
        for step in steps:

            def loss(step=step):
                optimiser.zero_grad()
                (value := model(step)).backward()
                return value

            optimiser.step(loss)

    runs = []
    for seed, lr, steps in ((0, 0.05, saved_after), (0, 0.05, saved_after), (1, 0.3, loaded_after)):
        model = Model(seed, device)
        model.table.requires_grad_(False)
        runs.append((model, kind(model.parameters(), lr=lr)))
        run(*runs[-1], range(steps))
    _, saver, loader = runs
    save_checkpoint(tmp_path, saver[0], saver[1:])
    load_checkpoint(tmp_path, loader[0], loader[1:])
    for each in runs:
        run(*each, range(2, 4))
    for model, optimiser in (saver, loader):
        assert_same(state_of(model, [optimiser]), state_of(runs[0][0], runs[0][1:]))


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_state_in_fp32_beside_a_bf16_parameter_is_not_rounded(tmp_path):
    def made(steps):
        model = nn.Linear(2, 2, dtype=torch.bfloat16)
        optimiser = torch.optim.NAdam(model.parameters())
        for _ in range(steps):
            model.weight.sum().backward()
            optimiser.step()
        return model, [optimiser]

    save_checkpoint(tmp_path, *(saved := made(2)))
    load_checkpoint(tmp_path, *(loaded := made(0)))
    assert_same(state_of(*loaded), state_of(*saved))


def test_sparse_gradients_and_their_state(tmp_path):
    def made(seed):
        torch.manual_seed(seed)
        model = nn.ModuleList(nn.Embedding(5, 2, sparse=True) for _ in range(2))
        model.register_buffer("links", torch.randn(2, 2).to_sparse())
        optimisers = [
            torch.optim.SparseAdam(model[0].parameters()),
            torch.optim.SGD(model[1].parameters(), momentum=0.9),
        ]
        for layer, optimiser in zip(model, optimisers, strict=True):
            layer(torch.tensor([seed, 3])).square().sum().backward()
            optimiser.step()
        return model, optimisers

    save_checkpoint(tmp_path, *made(0))
    load_checkpoint(tmp_path, *(loaded := made(1)))
    assert_same(state_of(*loaded), state_of(*made(0)))


def test_a_save_before_the_first_step_changes_nothing(tmp_path):
    model, optimisers = trained(0)
    before, generator = state_of(model, optimisers), torch.get_rng_state()
    save_checkpoint(tmp_path, model, optimisers)
    assert_same(state_of(model, optimisers), before)
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_load_while_gradients_exist(tmp_path):
    saved, loaded = trained(3), trained(0, seed=1)
    for model, _ in (saved, loaded):
        model.spare.requires_grad_(False)
    save_checkpoint(tmp_path, *saved)
    loaded[0](0).backward()
    load_checkpoint(tmp_path, *loaded)
    assert_same(state_of(*loaded), state_of(*saved))


@pytest.mark.parametrize("storage", ["device", "host"])
def test_a_parameter_that_never_had_a_gradient(device, tmp_path, storage):
    saved, loaded = (trained(n, seed=n, device=device, storage=storage) for n in (2, 0))
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *loaded)
    for each in (saved, loaded):
        train(*each, [2])
    assert_same(state_of(*loaded), state_of(*saved))


def test_a_scheduler_made_after_the_load(tmp_path):
    model, optimisers = trained(1)
    for optimiser in optimisers:
        optimiser.param_groups[0]["notes"] = {1: ("a", None)}
        torch.optim.lr_scheduler.LinearLR(optimiser, 0.5)
    save_checkpoint(tmp_path, model, optimisers)
    load_checkpoint(tmp_path, *(loaded := trained(0)))
    for optimiser in loaded[1]:
        assert optimiser.param_groups[0]["initial_lr"] == 0.05
        assert optimiser.param_groups[0]["notes"] == {1: ("a", None)}
        torch.optim.lr_scheduler.LinearLR(optimiser, 0.5, last_epoch=0)


def two_tables(order, together):
    model = nn.ModuleDict({name: EngramTable(5, 2) for name in order})
    groups = [{"params": model[name], "lr": ord(name) / 1000} for name in order]
    optimisers = [
        seamops.optim.SparseAdam(each) for each in ([groups] if together else [[g] for g in groups])
    ]
    return model, optimisers


@pytest.mark.parametrize("together", [True, False])
def test_tables_in_another_order_are_matched_by_name(tmp_path, together):
    saved, loaded = two_tables("ab", together), two_tables("ba", together)

    def step(model, optimisers, factor):
        (model["a"](torch.tensor([1])) + factor * model["b"](torch.tensor([1, 2]))).sum().backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()

    step(*saved, 5)
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, *loaded)
    for each in (saved, loaded):
        step(*each, -2)
    assert_same(state_of(loaded[0]), state_of(saved[0]))


def test_parameters_and_optimisers_in_another_order(tmp_path):
    saved, model = trained(2), Model(seed=1)
    optimisers = [
        seamops.optim.SparseAdam(model.table),
        torch.optim.AdamW(reversed(list(model.named_parameters()))),
    ]
    save_checkpoint(tmp_path, *saved)
    load_checkpoint(tmp_path, model, optimisers)
    assert optimisers[1].param_groups[0]["param_names"] == ["spare.weight", "body.weight"]
    for each in (saved, (model, optimisers)):
        train(*each, [2])
    assert_same(state_of(model), state_of(saved[0]))


def warned_by_load(*args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_checkpoint(*args)
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize("dense", [torch.optim.SGD, torch.optim.Adamax])
def test_the_state_of_another_kind_of_optimiser_is_left_and_named(tmp_path, dense):
    saved, model = trained(2), Model(seed=1)
    optimisers = [dense(model.parameters(), lr=0.7), seamops.optim.SGD(model.table, lr=0.7)]
    before = state_of(model, optimisers)
    save_checkpoint(tmp_path, *saved)
    warned = warned_by_load(tmp_path, model, optimisers)
    assert "optimizer0's state of body.weight; optimizer1's state of table" in warned
    assert_same(state_of(model, optimisers), state_of(saved[0]) + before[1:])


def test_groups_that_were_joined_keep_their_own_options(tmp_path):
    model = Model()
    groups = [
        {"params": weight, "lr": 1 + place} for place, weight in enumerate(model.parameters())
    ]
    save_checkpoint(tmp_path, model, [torch.optim.Adam(groups)])
    joined = torch.optim.Adam(model.parameters(), lr=9)
    assert "joins saved groups whose options differ" in warned_by_load(tmp_path, model, [joined])
    assert joined.param_groups[0]["lr"] == 9


def test_a_table_outside_the_model_has_its_state_saved_with_a_warning(tmp_path):
    saved, loaded = trained(1), trained(0)
    with pytest.warns(UserWarning, match="the model does not hold optimizer0's member 0"):
        save_checkpoint(tmp_path, saved[0].body, saved[1][1:])
    load_checkpoint(tmp_path, loaded[0].body, loaded[1][1:])
    assert_same(state_of(*loaded)[2], state_of(*saved)[2])


def test_an_optimiser_that_was_not_saved_is_refused(tmp_path):
    save_checkpoint(tmp_path, Model())
    model = Model(seed=1)
    with refused("has no optimiser of body.weight, spare.weight"):
        load_checkpoint(tmp_path, model, optimisers_of(model))
    assert_same(state_of(model), state_of(Model(seed=1)))


def test_a_rollback_lets_the_models_zero_grad_drop_a_tables_gradient(tmp_path):
    (model, optimisers), straight = trained(2), trained(3)
    save_checkpoint(tmp_path, model, optimisers)
    (model(2) * torch.nan).backward()
    load_checkpoint(tmp_path, model, optimisers)
    model.zero_grad()
    train(model, optimisers, [2])
    assert_same(state_of(model, optimisers), state_of(*straight))


def test_training_goes_on_after_a_load_in_inference_mode(tmp_path):
    save_checkpoint(tmp_path, *trained(2))
    model, optimisers = trained(0, seed=1)
    with torch.inference_mode():
        load_checkpoint(tmp_path, model, optimisers)
    train(model, optimisers, [2])
    assert_same(state_of(model, optimisers), state_of(*trained(3)))


def test_what_was_made_in_inference_mode_loads_in_it(tmp_path):
    saved = trained(2)
    save_checkpoint(tmp_path, *saved)
    with torch.inference_mode():
        model, optimisers = trained(0, seed=1)
        load_checkpoint(tmp_path, model, optimisers)
    assert_same(state_of(model, optimisers), state_of(*saved))


def test_one_optimiser_needs_no_list(tmp_path):
    saved, (model, optimisers) = trained(2), trained(0, seed=1)
    save_checkpoint(tmp_path, saved[0], seamops.optim.Combined(*saved[1]))
    load_checkpoint(tmp_path, model, seamops.optim.Combined(*optimisers))
    assert_same(state_of(model, optimisers), state_of(*saved))


@pytest.mark.parametrize("call", [save_checkpoint, load_checkpoint])
def test_a_scheduler_is_no_optimiser(tmp_path, call):
    model, optimisers = trained(1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimisers[0], 1)
    with pytest.raises(RuntimeError, match=r"optimizers\[2\] is a StepLR.*goes in extra"):
        call(tmp_path, model, [*optimisers, scheduler])
