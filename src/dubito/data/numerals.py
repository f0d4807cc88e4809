"""Numbers as people write them: 1,234.5 and 1.234,5, $12, 40%, (300)."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dubito.data.notation import Readings

DECIMAL_MARKS = (".", ",")
MAYBE_THOUSANDS = re.compile(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$")
CODE = re.compile(r"^(?:0[0-9]+|[0-9]{19,})$")  # padded with zeros, or too long for a float
HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
"""Translates the wide digits and letters of East Asian keyboards to ASCII."""

_CURRENCY = (
    r"(?:US|AU|CA|NZ|HK|[ACRS])?\$|[¢-¥\u20a0-\u20bf]|kr\.?|zł|Kč|Rs\.?"
    r"|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL)(?: |$)"
)
_DRESSED = re.compile(
    rf"(?P<before>[-+]?) ?(?:{_CURRENCY})? ?(?P<inside>[-+]?)"
    r"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?(?:[eE][-+]?[0-9]+)?)"
    rf"(?P<after>-?) ?(?:%|{_CURRENCY})?"
)
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u221e": "inf"})
_INFINITY = re.compile(r"[-+]?inf(?:inity)?", re.IGNORECASE)


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}' ][0-9]{{3}})+"
    lakhs = rf"[1-9][0-9]?(?:[{thousands}][0-9]{{2}})+[{thousands}][0-9]{{3}}"
    whole = f"{grouped}|{lakhs}" if thousands == "," else grouped
    return re.compile(
        rf"(?:{whole})(?:[{decimal}][0-9]*)?"
        rf"|(?:[0-9]+(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )


_WITH_POINT = _grammar(".", ",")
_WITH_COMMA = _grammar(",", ".")
_POINT_TO_PLAIN = str.maketrans("", "", ",' ")
_COMMA_TO_PLAIN = str.maketrans(",", ".", ".' ")
_UNREADABLE = (math.nan, math.nan)


def read_numeral(text: str) -> tuple[float, float]:
    """The value with a decimal point and with a decimal comma; NaN for a reading that fails."""
    if not text.isascii():
        text = text.translate(HALF_WIDTH).translate(_TYPOGRAPHY)
    bracketed = text.startswith("(") and text.endswith(")")  # an accountant's minus
    match = _DRESSED.fullmatch(text[1:-1] if bracketed else text)
    if match is None:
        return (float(text), float(text)) if _INFINITY.fullmatch(text) else _UNREADABLE
    before, inside, digits, after = match.groups()
    signs = before + inside + after + "-" * bracketed
    if len(signs) > 1:
        return _UNREADABLE
    sign = -1.0 if signs == "-" else 1.0
    with_point, with_comma = _UNREADABLE
    if _WITH_POINT.fullmatch(digits):
        with_point = sign * float(digits.translate(_POINT_TO_PLAIN))
    if _WITH_COMMA.fullmatch(digits):
        with_comma = sign * float(digits.translate(_COMMA_TO_PLAIN))
    return with_point, with_comma


def read_numerals(spellings: Sequence[str]) -> Readings:
    """Both readings of each spelling."""
    values = np.array([read_numeral(text) for text in spellings], dtype=np.float64)
    return Readings(DECIMAL_MARKS, values.reshape(-1, 2))


def unmistakable(number: str) -> str:
    """The text of a true number, such that no convention can take its point for thousands."""
    return number + "0" if MAYBE_THOUSANDS.match(number) else number


def cast_plain(text: pa.Array | pa.ChunkedArray, to: pa.DataType) -> pa.Array | None:
    """Arrow's fast conversion of text that a program wrote; None if any cell needs more care."""
    try:
        text[:32].cast(to)  # a cast that fails is slow, so try a few cells first
        return text.cast(to)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
