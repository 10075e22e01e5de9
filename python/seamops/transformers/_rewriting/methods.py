"""A stock method and its forms, which are rewritten copies, each guarded on what it assumed."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from seamops.transformers._rewriting import source
from seamops.transformers._rewriting.compiling import Declined, compile_guards, compile_program
from seamops.transformers._rewriting.lowering import lower
from seamops.transformers._rewriting.program import Account, Program
from seamops.transformers._rewriting.source import UnreadableError

_MOST_FORMS = 64  # a real class has a few
_NO_FORM = "it changed after accelerate, and has not run outside torch.compile since"
_TOO_MANY = f"its class has been set up in more than {_MOST_FORMS} ways"


@dataclass(frozen=True)
class Kind:
    """A kind of module, with the rules that are tried on it."""

    name: str
    rules: tuple[Callable[[Program], None], ...]
    method: str = "forward"
    optional: tuple[str, ...] = ()  # parameters on whose being None the rules depend


class _Form(NamedTuple):
    function: Callable[..., Any]
    serves: Callable[[Any, dict[str, Any]], bool]
    account: Account


def warning(reason: str) -> Account:
    return Account(stock=(reason,), warnings=(reason,))


class Method:
    def __init__(self, owner: type, kind: Kind) -> None:
        self.kind = kind
        self.stock = getattr(owner, kind.method)
        self.function = source.undecorated(self.stock)
        definer = next(each for each in owner.__mro__ if kind.method in vars(each))
        self.patched = warning(f"something else has replaced {definer.__name__}.{kind.method}")
        self._refusal = self.patched if source.is_patch(self.function, definer.__module__) else None
        code = getattr(self.function, "__code__", None)
        self.arity = code and code.co_argcount - 1
        self._forms: list[_Form] = []
        self._by_guards: dict[tuple[str, ...], _Form] = {}

    def prepare(self, module: Any, is_early: bool = True) -> Account:
        """Makes the forms that this module needs. Gives the account of a call with every input."""
        choices = itertools.product((True, False), repeat=len(self.kind.optional))
        try:
            if not self._refusal:
                first, *_ = (self._form_for(module, given, is_early) for given in choices)
                return first.account
        except UnreadableError as error:
            self._refusal = Account(stock=(str(error),))
        return self._refusal

    def _form_for(self, module: Any, choice: tuple[bool, ...], is_early: bool) -> _Form:
        given = dict(zip(self.kind.optional, choice, strict=True))
        stand_ins = {name: is_given or None for name, is_given in given.items()}
        for form in self._forms:
            if form.serves(module, stand_ins):
                return form
        program = lower(self.function, module, given, is_early=is_early)
        for rule in self.kind.rules:
            rule(program)
        if not program.account.fused and not program.account.stock:
            program.note(stock="its code has nothing that seamops recognises")
        # An early form is made for weights that are not here yet, so its guards do not hold now.
        key = (*program.guards, *(str(id(value)) for value in program.constants.values()))
        if key not in self._by_guards:
            form = _Form(compile_program(program), compile_guards(program), program.account)
            self._by_guards[key] = form
            self._forms.append(form)
        return self._by_guards[key]

    def run(self, module: Any, step: Any, args: Any, kwargs: Any) -> tuple[Account, bool, Any]:
        """The call's account, whether it ran, and its result. If not, the stock code must run."""
        for is_last_try in (False, True):
            for function, _, account in self._forms:
                result = function(module, step, *args, **kwargs)
                if not isinstance(result, Declined):
                    return account, True, result
                if result.account is not None:
                    return result.account, False, None
            if is_last_try or self._refusal or torch.compiler.is_compiling():
                break
            if len(self._forms) >= _MOST_FORMS:
                return warning(_TOO_MANY), False, None
            self.prepare(module, is_early=False)
        return self._refusal or warning(_NO_FORM), False, None
