"""Makes another batch out of a call's tokens, to check that their results keep their bits.

That is rule 9 of docs/rules.md.
"""

from torch import Tensor

from seamops._kit.accuracy import bits
from seamops._kit.operators import Arguments, Batch, Pick


def take(tensor: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    """As `index_select`, for any dtype."""
    return bits(tensor).index_select(axis, index).view(tensor.dtype)


def take_rows(args: Arguments, index: Tensor, *names: str) -> Arguments:
    return {name: take(args[name], index) for name in names if args.get(name) is not None}


def by_rows(*names: str) -> Batch:
    """For an operator whose tokens are the first axis of these tensors. The first is never None."""

    def batch(args: Arguments, pick: Pick) -> Arguments:
        return take_rows(args, pick(len(args[names[0]])), *names)

    return batch
