"""Reading and editing the FX graph that Inductor hands to a post-grad pass."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode

aten = torch.ops.aten
_RESHAPES = ("aten::reshape", "aten::view", "aten::unsqueeze", "aten::squeeze.dim", "aten::alias")


def is_call(node: Any, *names: str) -> bool:
    """By name, since an op of vLLM's may not exist in another release."""
    target = getattr(node, "target", None)
    return isinstance(target, torch._ops.OpOverload) and target.name() in names


def calls_of(graph: fx.Graph, name: str) -> list[fx.Node]:
    return [node for node in graph.nodes if is_call(node, name)]


def arguments(node: fx.Node) -> dict[str, Any]:
    """By the names in the op's schema, with its defaults."""
    fields = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((field.name for field in fields), node.args, strict=False))
    return {field.name: field.default_value for field in fields} | given | dict(node.kwargs)


def value(node: fx.Node) -> Any:
    return node.meta["val"]


def _reshaped(node: Any) -> Any:
    """What `node` is another shape of, with its elements in the same order; or `None`."""
    if is_call(node, *_RESHAPES):
        return node.args[0]
    if is_call(node, "aten::permute") and is_call(inner := node.args[0], "aten::permute"):
        order = [inner.args[1][axis] for axis in node.args[1]]
        if order == list(range(len(order))):
            return inner.args[0]
    return None


def _lineage(node: fx.Node) -> Iterator[fx.Node]:
    while node is not None:
        yield node
        node = _reshaped(node)


def origin(node: fx.Node) -> fx.Node:
    """The node that computed these elements, in this order."""
    return list(_lineage(node))[-1]


def is_only_reader(reader: fx.Node, node: fx.Node) -> bool:
    """Of `origin(node)`, which `reader` reads through `node`."""
    source = origin(node)
    while node is not source:
        if set(node.users) != {reader}:
            return False
        reader, node = node, node.args[0]  # type: ignore[assignment]
    return set(source.users) == {reader}


def item_of(node: fx.Node, index: int, name: str) -> Any:
    """The call of op `name`, if `node` is its result number `index`."""
    if node.target is operator.getitem and node.args[1] == index and is_call(node.args[0], name):
        return node.args[0]
    return None


def items(node: fx.Node, index: int) -> list[fx.Node]:
    return [user for user in node.users if user.args[1] == index]


def call(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    """Adds a call, and traces it. Nothing reads it yet, so a failure changes no result."""
    values: Any = fx.map_arg(args, value)
    with detect_fake_mode(values):  # type: ignore[union-attr]
        result = target(*values)
    node = graph.call_function(target, args)
    node.meta["val"] = result
    return node


def results(node: fx.Node) -> list[fx.Node]:
    return [call(node.graph, operator.getitem, node, index) for index in range(len(value(node)))]


def reshape(node: fx.Node, shape: Any) -> fx.Node:
    """`shape` has one size at most that is not a constant, which is the number of tokens."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return call(node.graph, aten.reshape.default, node, sizes)


def replace(pairs: list[tuple[fx.Node, fx.Node]]) -> None:
    """Each old node's readers read the new one instead. Either all of them do, or none."""
    shaped = [(old, reshape(new, value(old).shape)) for old, new in pairs]
    for old, new in shaped:
        old.replace_all_uses_with(new)
