"""`EngramLayer` and the hash's constants, against results recorded from DeepSeek's public demo."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from seamops.engram import EngramLayer, compressed_token_map, hash_parameters
from support import ROOT, refused

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The demo's Engram module for the second of the layers (1, 15), with random weights: its state
# dict, its inputs and output, and its map for the first 3000 tokens of TOKENIZER.
DEMO = load_file(ROOT / "tests/stored/engram-demo.safetensors")


def demo_layer(device):
    token_map = DEMO["token_map"].long()
    hashing = hash_parameters([1, 15], 3, 2, [30, 40], int(token_map.max()) + 1)[1]
    layer = EngramLayer(16, *hashing, 4, hc_mult=4, token_map=token_map, pad_id=2).to(device)
    layer.load_demo_weights(DEMO)
    return layer, DEMO["hidden"].to(device), DEMO["tokens"].to(device)


def test_the_published_table_sizes():
    layers = hash_parameters((1, 14), 4, 8, 16_000_000, 99_092)
    assert [int(sizes.sum()) for _, sizes in layers] == [384_006_168, 384_016_682]


def test_the_token_map_is_the_demos():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    except OSError as error:
        pytest.skip(f"cannot load {TOKENIZER}: {str(error).splitlines()[0]}")
    token_map = compressed_token_map(tokenizer)
    assert token_map[:3000].tolist() == DEMO["token_map"].tolist()
    assert len({int(token_map[tokenizer.encode(word)]) for word in ("The", " the", "the")}) == 1


def test_the_output_is_the_demos(device):
    layer, hidden, tokens = demo_layer(device)
    assert_close(layer(hidden, tokens).cpu(), DEMO["output"])
    assert torch.equal(layer(hidden, layer.prefetch(tokens)), layer(hidden, tokens))


@torch.no_grad()
def test_decoding_step_by_step_gives_the_whole_sequences_result(device):
    layer, hidden, tokens = demo_layer(device)
    state, lengths = layer.new_state(len(tokens)), [1, 1, 11, 0, 1, 2, 4]
    steps = zip(hidden.split(lengths, 1), tokens.split(lengths, 1), strict=True)
    assert_close(torch.cat([layer(*step, state) for step in steps], 1), layer(hidden, tokens))


def test_another_hash_layout_is_refused():
    saved, other = (
        EngramLayer(8, *hash_parameters([1], 3, 2, 10, 20, seed)[0], 4) for seed in (0, 1)
    )
    with refused("hash_layout differs"):
        other.load_state_dict(saved.state_dict())


def test_hash_parameters_take_numpys_integers():
    plain = hash_parameters([1], 3, 2, 100, 256)
    for base_size in (np.int64(100), np.array([100, 100])):
        assert_close(hash_parameters([1], 3, 2, base_size, 256), plain)
