"""The code behind `seamops check`, `seamops bench` and `seamops.kit`. It is not public.

`operators.py` defines an operator's description, from which `cases/` makes calls, `run/` checks
them, `bench/` times them and `reports/` shows the results. Every other folder is a family of
operators, with some of these files:

- `operators.py`: the descriptions. A large family keeps some of them in files beside it.
- `reference.py`: the formulas in plain PyTorch.
- `verify.py`: the comparison of results with the reference.
- `workloads.py`: the benchmark's rows.
- `peers.py`: other implementations, which the benchmark times too.
- `specs/`: for each operator, the values from which its cases are drawn.
"""
