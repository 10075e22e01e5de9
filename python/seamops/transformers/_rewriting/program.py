"""A method as a list of statements in static single assignment form, and the edits to that list."""

import ast
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

STEP = "_step"  # the name under which rewritten code has its Step, or None


class Account(NamedTuple):
    """What one way of running a module fuses, and why it leaves the rest."""

    fused: tuple[str, ...] = ()
    stock: tuple[str, ...] = ()
    absorbed: tuple[str, ...] = ()  # the children whose work it does, so that they are not called
    missed: tuple[str, ...] = ()  # what the same call counted as fused, and then could not fuse
    warnings: tuple[str, ...] = ()  # those of the reasons in `stock` that a user would not expect


@dataclass(eq=False)
class Statement:
    nodes: list[ast.stmt]
    targets: tuple[str, ...]
    line: int
    mutated: str | None = None  # the value that it changes in place; its target is the new state
    is_opaque: bool = False  # kept as it was written, so it may do anything
    is_fused: bool = False  # an operator now does its work, so it goes unless something reads it

    def reads(self) -> set[str]:
        found = (node for each in self.nodes for node in ast.walk(each))
        return {node.id for node in found if isinstance(node, ast.Name)} - set(self.targets)

    def writes_in_place(self) -> bool:
        for node in (node for each in self.nodes for node in ast.walk(each)):
            is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, ast.AugAssign) or (is_stored and isinstance(node, ast.Subscript)):
                return True
            if isinstance(node, ast.Attribute) and (is_stored or node.attr.endswith("_")):
                return True
        return False


@dataclass
class Program:
    """It is made for one module, and then serves every module for which its `guards` hold."""

    function: FunctionType
    arguments: ast.arguments
    module: Any
    is_early: bool = False  # made before the first call, when weights may be sharded or absent
    statements: list[Statement] = field(default_factory=list)
    result: ast.expr = field(default_factory=lambda: ast.Constant(None))
    values: dict[str, ast.expr] = field(default_factory=dict)  # what each name is known to hold
    perhaps_unbound: set[str] = field(default_factory=set)
    is_edited: bool = False
    guards: list[str] = field(default_factory=list)
    # Conditions on each call. If one fails, the stock code runs and its Account says why.
    preconditions: dict[str, Account] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    known: dict[str, Any] = field(default_factory=dict)  # what the guards bind, for this module
    account: Account = field(default_factory=Account)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    @property
    def parameters(self) -> list[str]:
        """Without `self`."""
        return [argument.arg for argument in self.arguments.args[1:]]

    def fresh(self, stem: str = "") -> str:
        return f"_{stem.strip('_')}_{next(self._numbers)}".replace("__", "_value_")

    def constant(self, value: Any) -> str:
        """The name under which the rewritten code has this object."""
        name = next((name for name, held in self.constants.items() if held is value), None)
        name = name or self.fresh(getattr(value, "__name__", "").strip("<>"))
        self.constants[name] = value
        return name

    def call(self, function: Any, *arguments: Any, **keywords: Any) -> str:
        """The source of a call. Each argument is source too."""
        listed = [*map(str, arguments), *(f"{name}={value}" for name, value in keywords.items())]
        return f"{self.constant(function)}({', '.join(listed)})"

    def evaluate(self, source: str) -> Any:
        """An expression that depends on nothing but the module."""
        names = {"self": self.module} | self.constants | self.known
        return eval(source, self.function.__globals__, names)

    def guard(self, condition: str) -> None:
        if condition not in self.guards:
            self.guards.append(condition)

    def holds(self, condition: str) -> bool:
        """Whether it holds for the module. The program is then guarded on that answer."""
        answer = bool(self.evaluate(condition))
        self.guard(f"({condition})" if answer else f"not ({condition})")
        return answer

    def is_number(self, source: str) -> bool:
        return self.holds(f"isinstance({source}, (int, float))")

    def note(self, **entries: str) -> None:
        """Adds to the fields of the account."""
        for name, entry in entries.items():
            held = tuple(dict.fromkeys((*getattr(self.account, name), entry)))
            self.account = self.account._replace(**{name: held})

    def warn(self, reason: str) -> None:
        self.note(stock=reason, warnings=reason)

    def definer(self, name: str) -> Statement | None:
        return next((each for each in self.statements if name in each.targets), None)

    def users(self, name: str) -> list[Statement]:
        return [each for each in self.statements if name in each.reads()]

    def returned(self) -> list[str]:
        """The source of the result, or of its parts."""
        parts = self.result.elts if isinstance(self.result, ast.Tuple) else [self.result]
        return list(map(ast.unparse, parts))

    def replace(self, old: Iterable[Statement], source: str) -> bool:
        """Puts assignments, which must set all of their targets, where the last of `old` was.

        Statements before that place which read those targets move below it. If one of them cannot
        be moved, nothing changes and the result is False.
        """
        old = list(old)
        last = max(map(self.statements.index, old))
        new = [_assignment(node, self.statements[last].line) for node in ast.parse(source).body]
        pending = {name for each in old for name in each.targets}
        needed = {name for each in new for name in each.reads()} - pending
        before, moved = [], []
        for each in self.statements[:last]:
            if each in old:
                continue
            if each.reads().isdisjoint(pending):
                before.append(each)
            elif _is_arithmetic(each) and needed.isdisjoint(each.targets):
                moved.append(each)
                pending.update(each.targets)
            else:
                return False
        for name in (name for each in old for name in each.targets):
            self.values.pop(name, None)
        self.statements[: last + 1] = [*before, *new, *moved]
        self.is_edited = True
        return True

    def add_keyword(self, call: ast.Call, name: str, source: str) -> None:
        call.keywords.append(ast.keyword(name, ast.parse(source, mode="eval").body))
        self.is_edited = True

    def substitute(self, name: str, source: str) -> None:
        """Has all that read `name` read this in its place."""

        class Substitution(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                is_read = node.id == name and isinstance(node.ctx, ast.Load)
                return ast.parse(source, mode="eval").body if is_read else node

        for statement in self.statements:
            if not statement.is_fused:
                statement.nodes = list(map(Substitution().visit, statement.nodes))
        self.result = Substitution().visit(self.result)

    def remove_fused(self) -> None:
        live = {node.id for node in ast.walk(self.result) if isinstance(node, ast.Name)}
        kept = []
        for each in reversed(self.statements):
            if not each.is_fused or not live.isdisjoint(each.targets):
                kept.append(each)
                live |= each.reads()
        self.statements = kept[::-1]


def _assignment(node: ast.stmt, line: int) -> Statement:
    assert isinstance(node, ast.Assign)
    names = (name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name))
    return Statement([node], tuple(names), line)


_PURE_METHODS = {"to", "float", "type_as", "transpose", "view", "reshape", "contiguous"}


def _is_arithmetic(statement: Statement) -> bool:
    if statement.is_opaque or statement.mutated:
        return False
    calls = (node for node in ast.walk(statement.nodes[0]) if isinstance(node, ast.Call))
    return all(getattr(call.func, "attr", None) in _PURE_METHODS for call in calls)
