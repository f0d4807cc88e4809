"""Other libraries' errors and absence, in words that fit into one of our messages."""

from importlib.util import find_spec

from dubito.errors import InputError

_LONGEST_GIST = 200


def require(*packages: str) -> None:
    """Refuse unless these packages of the optional extra are installed."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise InputError(
            f"A backbone needs {' and '.join(missing)}, which dubito does not install by default. "
            "Run: pip install 'dubito[backbone]'"
        )


def gist(error: BaseException) -> str:
    """The first line of the error that began it all."""
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0] or type(error).__name__
    return line[:_LONGEST_GIST].rstrip(".: ")
