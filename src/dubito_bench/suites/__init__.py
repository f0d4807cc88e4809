"""The suites, in the order of the figures page. Each is the `SUITE` of the module of its name."""

from importlib import import_module

from dubito.errors import InputError
from dubito_bench.suite import Suite

NAMES: list[str] = [
    "arena",
    "promises",
    "guarantees",
    "pricing",
    "uci",
    "tables",
    "text",
    "mnist",
    "cifar10",
    "networks",
    "speed",  # after the suites whose fits it shares, since its own runs go one at a time
    "toy",
    "ablations",
]


def load_suite(name: str) -> Suite:
    if name not in NAMES:
        raise InputError(f"There is no suite {name!r}. Choose from {', '.join(NAMES)}.")
    suite: Suite = import_module(f"dubito_bench.suites.{name}").SUITE
    return suite
