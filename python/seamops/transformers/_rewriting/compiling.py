"""Compiles a Program back into a Python function."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

from seamops.transformers._rewriting.program import STEP, Account, Program

_LOCAL_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Declined:
    """What a compiled program returns when it has run nothing."""

    def __init__(self, account: Account | None) -> None:
        self.account = account
        """Why the stock code has to run, or None if the program is for other modules."""


def compile_program(program: Program) -> Callable[..., Any]:
    """It takes `self`, the Step, and then the arguments of the stock function."""

    def decline(condition: str, account: Account | None) -> str:
        return f"if not ({condition}): return {program.constant(Declined(account))}"

    checks = [decline(" and ".join(program.guards) or "True", None)]
    if program.is_edited:
        checks += [decline(*each) for each in program.preconditions.items()]
    else:
        checks.append(decline("False", program.account))
    function = program.function
    line = function.__code__.co_firstlineno
    body = [_placed(node, line) for node in ast.parse("\n".join(checks)).body]
    if program.is_edited:
        body += _statements(program)

    # The constants are variables of an outer function, so that the stock globals stay as they are.
    outer: Any = ast.parse(
        f"def outer({', '.join(program.constants)}):\n"
        f"    def {function.__name__}({_parameters(program.arguments)}): pass\n"
        f"    return {function.__name__}"
    )
    _placed(outer, line).body[0].body[0].body = body
    found: dict[str, Any] = {}
    exec(compile(outer, function.__code__.co_filename, "exec"), function.__globals__, found)
    compiled = found["outer"](*program.constants.values())
    compiled.__defaults__, compiled.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return compiled


def compile_guards(program: Program) -> Callable[[Any, dict[str, Any]], bool]:
    """Says whether the program serves a module, given stand-ins for the optional parameters."""
    code = compile(" and ".join(program.guards) or "True", "<guards>", "eval")
    names, constants = program.function.__globals__, program.constants
    return lambda module, given: eval(code, names, {"self": module} | constants | given)


def _parameters(arguments: ast.arguments) -> str:
    names = [argument.arg for argument in arguments.args]
    names.insert(1, STEP)
    if arguments.vararg or arguments.kwonlyargs:
        names.append(f"*{arguments.vararg.arg if arguments.vararg else ''}")
    names += [argument.arg for argument in arguments.kwonlyargs]
    return ", ".join(names + ([f"**{arguments.kwarg.arg}"] if arguments.kwarg else []))


def _statements(program: Program) -> Iterator[ast.stmt]:
    """The function's body, with a `del` after each value's last use.

    The stock code frees a value by reusing its variable, but here each value has its own.
    """
    program.remove_fused()
    last_use = {
        name: statement
        for statement in program.statements
        for name in (*statement.targets, *sorted(statement.reads()))
    }
    nodes = [node for statement in program.statements for node in statement.nodes]
    scopes = [s for node in nodes for s in ast.walk(node) if isinstance(s, _LOCAL_SCOPES)]
    kept = program.perhaps_unbound | {
        node.id
        for tree in (program.result, *scopes)
        for node in ast.walk(tree)
        if isinstance(node, ast.Name)
    }
    own = {name for statement in program.statements for name in statement.targets} - kept
    line = program.function.__code__.co_firstlineno
    for statement in program.statements:
        line = statement.line
        yield from (_copied(node, line) for node in statement.nodes)
        if done := [name for name, user in last_use.items() if user is statement and name in own]:
            yield _placed(ast.parse(f"del {', '.join(done)}").body[0], line)
    yield _copied(ast.Return(program.result), line)


def _copied(node: ast.stmt, line: int) -> ast.stmt:
    """Statements share nodes, and each needs its own place."""
    return _placed(ast.parse(ast.unparse(_placed(node, line))).body[0], line)


def _placed(tree: Any, line: int) -> Any:
    """A traceback then shows the stock line that a statement came from."""
    for node in ast.walk(tree):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return tree
