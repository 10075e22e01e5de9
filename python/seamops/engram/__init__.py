"""Engram: large tables of n-gram embeddings, and the layer that reads them."""

from seamops.engram._checkpoint import load_checkpoint, save_checkpoint
from seamops.engram._fetch import Fetch
from seamops.engram._hashing import compressed_token_map, hash_parameters
from seamops.engram._layer import DecodeState, EngramLayer
from seamops.engram._table import EngramTable

__all__ = [
    "DecodeState",
    "EngramLayer",
    "EngramTable",
    "Fetch",
    "compressed_token_map",
    "hash_parameters",
    "load_checkpoint",
    "save_checkpoint",
]
