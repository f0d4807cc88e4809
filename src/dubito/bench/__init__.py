"""Benchmarks on public data. `python -m dubito.bench --help` lists them."""
