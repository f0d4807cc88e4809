"""Finding the module that `--network` names."""

import pkgutil
import runpy
from typing import Any

from dubito.errors import InputError, gist


def find_network(name: str) -> Any:
    """From FILE.py:NAME or PACKAGE:NAME, which is a module or a function that builds one."""
    from torch import nn  # slow to import, and --help does without it

    source, _, attribute = name.rpartition(":")
    if not source:
        raise InputError(f"--network takes FILE.py:NAME or PACKAGE:NAME, not {name!r}.")
    try:
        if source.endswith(".py"):
            found = runpy.run_path(source)[attribute]
        else:
            found = pkgutil.resolve_name(name)
        return found if isinstance(found, nn.Module) else found()
    except Exception as error:  # the user's code may raise anything
        raise InputError(
            f"Cannot get the network {name}: {type(error).__name__}: {gist(error)}. Name a "
            "torch.nn.Module, or a function without arguments that returns one."
        ) from error
