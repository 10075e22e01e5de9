"""Recognises seams in the source of a module's method, and compiles a copy that calls seamops.

transformers has hundreds of near copies of a few classes, and their signatures change from release
to release. So seamops keeps no copy of their code: it replaces the statements that it recognises,
and leaves the others as they are. docs/architecture.md has the reasons. In order:

- `source.py` finds the method's syntax tree.
- `lowering.py` turns it into a `Program`: a list of statements, each of which names one value.
- A `Kind`'s rules find formulas in it with `patterns.py`, and replace them by operators' calls.
- `compiling.py` makes a function of it, which starts by checking its guards: the conditions on
  the module that the lowering and the rules assumed.
- `methods.py` keeps those functions, and runs the first whose guards hold.
"""
