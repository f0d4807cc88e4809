"""Saying which optional library is absent."""

from importlib.util import find_spec

from dubito.errors import InputError


def require(*packages: str) -> None:
    """Refuse unless these packages of the optional extra are installed."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise InputError(
            f"A backbone needs {' and '.join(missing)}, which dubito does not install by default. "
            "Run: pip install 'dubito[backbone]'"
        )
