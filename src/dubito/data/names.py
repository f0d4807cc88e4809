"""Finding a column by a name that may be spelled a little differently, and messages."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from dubito.errors import InputError
from dubito.errors import warn as warn  # moved


def match_names(wanted: Sequence[str], available: Sequence[str]) -> dict[str, int]:
    """The position of each wanted name that is there: as spelled, or else in one other spelling."""
    exact = {name: position for position, name in enumerate(available)}
    found = {name: exact[name] for name in wanted if name in exact}
    absent = [name for name in wanted if name not in exact]
    if not absent:
        return found
    spare = grouped((name for name in available if name not in found), _folded)
    for folded, names in grouped(absent, _folded).items():
        if len(names) == len(spare[folded]) == 1:
            found[names[0]] = exact[spare[folded][0]]
    return found


def find_name(name: str, available: Sequence[str]) -> int:
    """The position of a column, or an error that lists the choices."""
    found = match_names([name], available)
    if name in found:
        return found[name]
    close = difflib.get_close_matches(name, available, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise InputError(f"There is no column {name!r}.{hint} Choose from {listed(available, 30)}.")


def check_distinct(names: Sequence[str]) -> None:
    """Refuses a table in which a name could mean either of two columns."""
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two columns are named {twice[0]!r}. Rename or remove one of them.")


def listed(values: Sequence[object], limit: int = 8) -> str:
    """The first few values, for a message."""
    shown = ", ".join(repr(value) for value in values[:limit])
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def grouped(texts: Iterable[str], key: Callable[[str], str]) -> defaultdict[str, list[str]]:
    """The texts under each key."""
    groups = defaultdict(list)
    for text in texts:
        groups[key(text)].append(text)
    return groups


def _folded(name: str) -> str:
    return re.sub(r"[\s_\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())
