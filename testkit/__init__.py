"""Envs, drivers and trainers that both the tests and the benchmarks use. It is not part of the package."""
