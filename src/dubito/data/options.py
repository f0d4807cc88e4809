"""What the user can say about a file whose spelling leaves room for doubt."""

import codecs
from dataclasses import dataclass

from dubito.data.dates import DATE_ORDERS
from dubito.data.numerals import DECIMAL_MARKS
from dubito.errors import InputError

_SEPARATOR_NAMES = {
    "comma": ",",
    "semicolon": ";",
    "tab": "\t",
    "\\t": "\t",
    "pipe": "|",
    "space": " ",
}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Each field left at None is worked out from the file."""

    separator: str | None = None  # one character, or comma, semicolon, tab, pipe or space
    encoding: str | None = None
    header: bool | None = None  # whether a row of names comes before the data
    decimal: str | None = None  # "." or ","
    date_order: str | None = None  # "dmy" or "mdy"
    sheet: str | None = None  # a name, or a number from 1

    def __post_init__(self) -> None:
        mark = self.separator_character
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise InputError(
                f"--separator must be one character, or comma, semicolon, tab, pipe or space, "
                f"not {self.separator!r}."
            )
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise InputError(f"--decimal must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise InputError(f"--date-order must be dmy or mdy, not {self.date_order!r}.")
        if self.encoding is not None:
            _check_encoding(self.encoding)

    @property
    def separator_character(self) -> str | None:
        """The separator itself, if it was given by name."""
        return self.separator and _SEPARATOR_NAMES.get(self.separator, self.separator)


def _check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
        "a".encode(encoding)  # refuses codecs that are not for text, such as base64
    except (LookupError, UnicodeError) as error:
        raise InputError(
            f"--encoding {encoding!r} is not known. Usual ones are utf-8, cp1252 and utf-16."
        ) from error
