"""The papers' experiments, and our own. `dubito bench --help` says how to run them."""
