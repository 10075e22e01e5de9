"""References, cases and benchmarks, for the `seamops` command and the tests. Not public."""
