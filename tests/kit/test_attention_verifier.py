"""The verifier catches errors that are planted for it."""

import pytest
import torch

import seamops
from seamops._kit.accuracy import Mismatch, bits
from seamops._kit.attention.case import Case, Store
from seamops._kit.attention.verify import verify

FP8 = Store(torch.float8_e4m3fn, "head")
MX = Store(torch.float8_e4m3fn, "mx")


def first_slot(args, name):
    return bits(args[name]).flatten(0, 1)[args["slot_mapping"][0]]


def unused_slot(args, name):
    free = min(set(range(16)) - set(args["slot_mapping"].tolist()))
    return bits(args[name]).flatten(0, 1)[free]


@pytest.mark.parametrize(
    ("stores", "target", "message"),
    [
        ({}, lambda args, q, scale: bits(q), "q"),
        ({}, lambda args, q, scale: first_slot(args, "k_cache"), "k"),
        ({}, lambda args, q, scale: first_slot(args, "v_cache"), "v"),
        ({}, lambda args, q, scale: unused_slot(args, "v_cache"), "the rest of v_cache"),
        ({"q": FP8}, lambda args, q, scale: bits(q), "q"),
        ({"q": MX}, lambda args, q, scale: bits(scale), "q's scale"),
        ({"k": MX}, lambda args, q, scale: first_slot(args, "k_scale_cache"), "k's scale"),
    ],
)
def test_one_wrong_bit(stores, target, message):
    def damaged(**args):
        result = seamops.qkv_norm_rope_cache(**args)
        target(args, *result).view(-1)[0] ^= 1
        return result

    with pytest.raises(Mismatch, match=rf"^{message}\["):
        verify(Case(5, 4, 2, 64, **stores).arguments("cpu"), damaged)


def test_rounding_between_the_steps():
    def with_a_rounded_table(cos_sin, **args):
        return seamops.qkv_norm_rope_cache(cos_sin=cos_sin.half(), **args)

    with pytest.raises(Mismatch):
        verify(Case(5, 4, 2, 64).arguments("cpu"), with_a_rounded_table)
