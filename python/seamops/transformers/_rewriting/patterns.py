"""Matches formulas against a Program.

A pattern is a Python expression, and sees through the program's variables.

| in a pattern | matches |
| --- | --- |
| `X`, in capitals | anything, and the same again wherever it is repeated |
| `(X := pattern)` | the pattern, and names what it matched |
| `own(X)` | an attribute of the module, such as `self.config.limit` |
| `either(a, b)` | one of them |
| `a + b`, `a * b` | either order |
| `x.sigmoid()` | also `torch.sigmoid(x)` and `F.sigmoid(x)`, with arguments by place or by name |
"""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from seamops.transformers._rewriting.program import Program, Statement

FLOAT32 = "float32"

# The parameters after the first, of the functions whose arguments are given in several ways.
_PARAMETERS = {
    "cat": ["dim"],
    "chunk": ["chunks", "dim"],
    "clamp": ["min", "max"],
    "mean": ["dim", "keepdim"],
    "repeat_interleave": ["repeats", "dim"],
    "softmax": ["dim"],
    "stack": ["dim"],
    "sum": ["dim", "keepdim"],
    "to": ["dtype"],
    "topk": ["k", "dim"],
}


@dataclass(frozen=True)
class Match:
    bound: dict[str, str] = field(default_factory=dict)  # the source of each wildcard's value
    inside: frozenset[str] = frozenset()  # the names that the pattern looked into

    def __getitem__(self, wildcard: str) -> str:
        return self.bound[wildcard]

    def get(self, wildcard: str) -> str | None:
        return self.bound.get(wildcard)


def match(
    program: Program,
    pattern: str,
    value: str,
    given: Match | None = None,
    *,
    through_casts: bool = False,
    where: Callable[[Match], Any] = bool,
) -> Match | None:
    """With `through_casts`, changes of dtype are passed over, and the caller must see to the
    result's dtype. A wildcard then gets its value from before any cast to float32."""
    found = _Matcher(program, through_casts).match(_parse(pattern), _parse(value), given or Match())
    return next((each for each in found if where(each) and _is_undisturbed(program, each)), None)


def find(program: Program, pattern: str, **options: Any) -> Iterator[tuple[Statement, str, Match]]:
    """Gives the names whose values match, and not those of casts around them. It goes from the
    end, so that a formula is found before its own parts. The options are those of `match`."""
    matcher = _Matcher(program, through_casts=True)
    for statement in program.statements[::-1]:
        for name in statement.targets:
            value = program.values.get(name)
            if statement.is_fused or value is None or matcher.cast(value):
                continue
            if found := match(program, pattern, name, **options):
                yield statement, name, found


def absorb(program: Program, *matches: Match) -> None:
    """Marks what they looked into as done by an operator."""
    inside = frozenset().union(*(each.inside for each in matches))
    for statement in program.statements:
        if any(name in inside and name in program.values for name in statement.targets):
            statement.is_fused = True


def dtype_sources(program: Program, value: str, leaves: Sequence[str]) -> set[str]:
    """Which of `leaves`, and FLOAT32, the value's dtype is promoted from."""
    matcher = _Matcher(program, through_casts=True)

    def sources(node: ast.expr) -> set[str]:
        if (text := ast.unparse(node)) in leaves:
            return {text}
        if cast := matcher.cast(node):
            return {FLOAT32} if cast[1] is None else sources(cast[1])
        match node:
            case ast.Name(name) if name in program.values:
                return sources(program.values[name])
            case ast.BinOp(left, _, right):
                return sources(left) | sources(right)
            case ast.Subscript(inner) | ast.Attribute(inner, "values"):
                return sources(inner)
            case ast.Call() if call := matcher.canonical(node):
                if "dtype" in call[1]:
                    is_wide = matcher.is_float32(call[1]["dtype"])
                    return {FLOAT32} if is_wide else sources(call[1]["0"])
                return sources(call[1]["0"])
            case ast.Call(args=[first]):
                return sources(first)
        return set()

    return sources(_parse(value))


@functools.lru_cache(maxsize=1024)
def _parse(source: str) -> ast.expr:
    return ast.parse(f"({source})", mode="eval").body


def _is_undisturbed(program: Program, found: Match) -> bool:
    """An operator reads its inputs where the formula ends, so nothing may change them before."""
    inside = [each for each in program.statements if not found.inside.isdisjoint(each.targets)]
    if not inside or isinstance(program.module, type):  # such a program is only read
        return True
    first, last = program.statements.index(inside[0]), program.statements.index(inside[-1])
    if any(
        each not in inside and each.writes_in_place() for each in program.statements[first:last]
    ):
        return False
    # A write in place may be fused away only if nothing outside the formula could see it.
    changed = [each.mutated for each in inside if each.mutated]
    return all(
        name in found.inside
        and name not in program.returned()
        and all(user in inside for user in program.users(name))
        for name in changed
    )


class _Matcher:
    def __init__(self, program: Program, through_casts: bool) -> None:
        self._program, self._through_casts = program, through_casts

    def match(self, pattern: Any, node: Any, so_far: Match) -> Iterator[Match]:
        match pattern:
            case ast.Name(wildcard) if wildcard.isupper():
                yield from self._bind(wildcard, *self._leaf(node, so_far))
            case ast.NamedExpr(ast.Name(wildcard), inner):
                for found in self._bind(wildcard, *self._leaf(node, so_far)):
                    yield from self.match(inner, node, found)
            case ast.Call(ast.Name("either"), choices):
                for choice in choices:
                    yield from self.match(choice, node, so_far)
            case ast.Call(ast.Name("own"), [ast.Name(wildcard)]):
                node, so_far = self._open(node, so_far)
                if isinstance(node, ast.Attribute) and _root(node) == "self":
                    yield from self._bind(wildcard, node, so_far)
            case ast.expr():
                yield from self._match_structure(pattern, *self._open(node, so_far))
            case list() if isinstance(node, list) and len(node) == len(pattern):
                if not pattern:
                    yield so_far
                    return
                for found in self.match(pattern[0], node[0], so_far):
                    yield from self.match(pattern[1:], node[1:], found)
            case None if node is None:
                yield so_far

    def _match_structure(self, pattern: ast.expr, node: Any, so_far: Match) -> Iterator[Match]:
        match pattern, node:
            case (ast.Constant(wanted), ast.Constant(value)) | (ast.Name(wanted), ast.Name(value)):
                if wanted == value:
                    yield so_far
            case ast.Tuple(wanted), ast.Tuple(parts) | ast.List(parts):
                yield from self.match(wanted, parts, so_far)
            case ast.BinOp(), ast.BinOp() if type(pattern.op) is type(node.op):
                sides = [pattern.left, pattern.right]
                yield from self.match(sides, [node.left, node.right], so_far)
                if isinstance(node.op, ast.Add | ast.Mult):
                    yield from self.match(sides, [node.right, node.left], so_far)
            case ast.Call(), ast.Call():
                yield from self._match_call(pattern, node, so_far)
            case _ if type(pattern) is type(node):
                (labels, children), (node_labels, node_children) = _fields(pattern), _fields(node)
                if labels == node_labels:
                    yield from self.match(children, node_children, so_far)

    def _match_call(self, pattern: ast.Call, node: ast.Call, so_far: Match) -> Iterator[Match]:
        wanted = self.canonical(pattern, is_pattern=True)
        if wanted is None:
            if not node.keywords:
                yield from self.match(
                    [pattern.func, *pattern.args], [node.func, *node.args], so_far
                )
            return
        name, arguments = self.canonical(node) or ("", {})
        if name == "softmax" and self._through_casts:
            arguments.pop("dtype", None)
        if name == wanted[0] and arguments.keys() == wanted[1].keys():
            given = [arguments[key] for key in wanted[1]]
            yield from self.match(list(wanted[1].values()), given, so_far)

    def canonical(
        self, call: ast.Call, is_pattern: bool = False
    ) -> tuple[str, dict[str, ast.expr]] | None:
        """A PyTorch function's or a tensor method's name, and its arguments by name or place."""
        if not isinstance(call.func, ast.Attribute) or ast.unparse(call.func.value) == "self":
            return None
        owner, name = call.func.value, call.func.attr
        is_function = ast.unparse(owner) == "torch" if is_pattern else self._is_torch(owner)
        positional = call.args if is_function else [owner, *call.args]
        if not positional:
            return None
        keys = ["0", *_PARAMETERS.get(name, [])]
        keys += map(str, range(len(keys), len(positional)))
        arguments = dict(zip(keys, positional, strict=False))
        arguments |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        if name == "topk":  # an order that is not asked for does no harm
            arguments.pop("sorted", None)
        return name, {key: value for key, value in arguments.items() if not _is_none(value)}

    def _is_torch(self, node: ast.expr) -> bool:
        return any(self._global(node) is module for module in (torch, torch.nn.functional))

    def is_float32(self, node: ast.expr) -> bool:
        return self._global(node) is torch.float32

    def _global(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value), node.attr, None)
        if isinstance(node, ast.Name) and node.id not in self._program.parameters:
            return self._program.function.__globals__.get(node.id)
        return None

    def cast(self, node: ast.expr) -> tuple[ast.expr, ast.expr | None] | None:
        """If it is one: its input, and the tensor whose dtype it takes, or None for float32."""
        name, arguments = (isinstance(node, ast.Call) and self.canonical(node)) or ("", {})
        match name, list(arguments.values()):
            case "float", [value]:
                return value, None
            case "type_as", [value, like]:
                return value, like
            case "to" | "type", [value, dtype]:
                dtype = self._program.values.get(ast.unparse(dtype), dtype)
                if isinstance(dtype, ast.Attribute) and dtype.attr == "dtype":
                    return value, dtype.value
                return (value, None) if self.is_float32(dtype) else None
        return None

    def _open(self, node: Any, so_far: Match) -> tuple[Any, Match]:
        """The expression that gave a name its value."""
        inside = set()
        while True:
            if isinstance(node, ast.Name) and node.id in self._program.values:
                inside.add(node.id)
                node = self._program.values[node.id]
            elif self._through_casts and isinstance(node, ast.Call) and (cast := self.cast(node)):
                node = cast[0]
            else:
                return node, Match(so_far.bound, so_far.inside | inside)

    def _leaf(self, node: Any, so_far: Match) -> tuple[Any, Match]:
        while self._through_casts and isinstance(node, ast.Name):
            cast = self.cast(self._program.values.get(node.id, node))
            if cast is None or cast[1] is not None:
                break
            node, so_far = cast[0], Match(so_far.bound, so_far.inside | {node.id})
        return node, so_far

    @staticmethod
    def _bind(wildcard: str, node: Any, so_far: Match) -> Iterator[Match]:
        if isinstance(node, ast.expr) and not isinstance(node, ast.Starred | ast.Slice):
            text = ast.unparse(node)
            if so_far.bound.get(wildcard, text) == text:
                yield Match(so_far.bound | {wildcard: text}, so_far.inside)


def _root(node: ast.expr) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _fields(node: ast.AST) -> tuple[list[Any], list[Any]]:
    """What has to be equal, such as an operator or an attribute's name, and what has to match."""
    labels, children = [], []
    for name, value in ast.iter_fields(node):
        if name in ("op", "ops", "attr"):
            labels.append(value if name == "attr" else [type(op) for op in _as_list(value)])
        elif name != "ctx":
            children.append(value)
    return labels, children


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
