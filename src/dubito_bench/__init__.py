"""The benchmarks behind `dubito bench`: the papers' experiments, and our own. Not a public API."""
