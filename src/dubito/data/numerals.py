"""Numbers as people write them: 1,234.5, 1.234,5, $12, 40%, (300), <5, 71 kg, 3 days 02:00:00."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import pandas as pd

DURATION = "duration"
"""The pseudo-unit of a column of durations, which are read as seconds."""

MULTIPLES = "k, M or B"
"""The pseudo-unit of a column of numbers such as 950k and 1.2M."""

MOSTLY = 0.8
"""The share of a column's cells that decides what it holds."""

DECIMAL_MARKS = (".", ",")
MAYBE_THOUSANDS = re.compile(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$")
HALF_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
"""Translates the wide digits and letters of East Asian keyboards to ASCII."""

_CURRENCY = (
    r"(?:US|AU|CA|NZ|HK|[ACRS])?\$|[¢-¥\u20a0-\u20bf]|kr\.?|zł|Kč|Rs\.?"
    r"|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL)(?: |$)"
)
# The ways to write each currency that has several.
_DOLLARS = ("$ USD US$", "$ AUD AU$ A$", "$ CAD CA$ C$", "$ BRL R$", "$ NZ$", "$ HK$", "$ S$")
_CROWNS = ("kr SEK", "kr NOK", "kr DKK")
_SYNONYMS = (*_DOLLARS, *_CROWNS, "€ EUR", "£ GBP", "¥ JPY", "¥ CNY", "₹ INR Rs", "zł PLN")
_BOUND = re.compile(
    r"(?:(?:n\.?d\.?|b[dq]l|lo[dq]|negative|positive) ?)?"
    r"\(?(?:(?P<low>=?[<≤≦\uff1c]|&lt;|less than|below|under)"
    r"|=?[>≥≧\uff1e]|&gt;|(?:more|greater) than|above|over)"
    r"=? ?([^()]+?)\)?(?:\*| \(?nd\)?)?|(.*\d)\+",
    re.IGNORECASE,
)
_SUFFIXES = {3: "k thousand tsd tys", 4: "万", 5: "lakh", 6: "m mn mio mln million", 7: "crore"}
_SUFFIXES |= {8: "亿 億", 9: "b bn mrd mld billion", 12: "t tn trillion"}
_POWERS = {suffix: power for power, words in _SUFFIXES.items() for suffix in words.split()}
_MULTIPLE = re.compile(rf"(.*\d) ?({'|'.join(_POWERS)})\.?( ?(?:{_CURRENCY}|\))?)", re.I | re.A)
_BRACKETS = re.compile(r"([^()\d]*)\( ?([^()]*?) ?\)([^()\d]*)")  # an accountant's minus
_DASH_FOR_ZERO = re.compile(rf"(?:{_CURRENCY}) ?-|- (?:{_CURRENCY})")  # a spreadsheet's "$ -"
_LETTERS = r"[^\W\d_]"
_WITH_UNIT = re.compile(
    rf"(.*?[\d)]) ?((?:{_LETTERS}|[°/])(?:{_LETTERS}|[°/·.^]| (?=\D)|[23]\b){{0,15}})"
)
# These scale a number, give its sign, or make it an ordinal.
_NOT_UNITS = re.compile(r"[kKMB]|bn|(?i:cr|dr|(?:st|nd|rd|th)\b.*)")
_UNIT_SAMPLE = 500
_LONGEST = 400  # characters
_DURATION = re.compile(
    r"-?(?:\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d(?:\.\d+)?"
    r"|P(?=.*\d)(?:\d+D)?(?:T(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?"
    r"|-?(?:\d+(?:\.\d+)? ?(?:days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s|ms) ?)+"
)
_WITH_SYMBOLS = re.compile(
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
    brackets = _BRACKETS.fullmatch(text) if "(" in text else None
    match = _WITH_SYMBOLS.fullmatch("".join(brackets.groups()) if brackets else text)
    if match is None and _DASH_FOR_ZERO.fullmatch(text):
        return 0.0, 0.0
    if match is None:
        return (float(text), float(text)) if _INFINITY.fullmatch(text) else _UNREADABLE
    before, inside, digits, after = match.groups()
    signs = before + inside + after + "-" * bool(brackets)
    if len(signs) > 1:
        return _UNREADABLE
    sign = -1.0 if signs == "-" else 1.0
    with_point, with_comma = _UNREADABLE
    if _WITH_POINT.fullmatch(digits):
        with_point = sign * float(digits.translate(_POINT_TO_PLAIN))
    if _WITH_COMMA.fullmatch(digits):
        with_comma = sign * float(digits.translate(_COMMA_TO_PLAIN))
    return with_point, with_comma


def read_quantity(text: str, unit: str | None = None) -> tuple[float, float]:
    """As `read_numeral`, for a cell that may end with this unit. A bound is its limit."""
    text = split_bound(text)[1]
    if unit is None or is_numeral(text):
        return read_numeral(text)
    if unit == DURATION:
        return (read_duration(text),) * 2
    if unit == MULTIPLES and (match := _MULTIPLE.fullmatch(text)):
        with_point, with_comma = read_numeral(match[1] + match[3])
        factor = 10 ** _POWERS[match[2].casefold()]
        return round(with_point * factor, 3), round(with_comma * factor, 3)
    parts = split_unit(text)
    return read_numeral(parts[0]) if parts and _key(parts[1]) == _key(unit) else _UNREADABLE


def is_numeral(text: str) -> bool:
    """Whether this is a number with either decimal mark."""
    return not all(map(math.isnan, read_numeral(text)))


def split_bound(text: str) -> tuple[str, str]:
    """The side, "<" or ">", and the limit of "<0.5", "ND<0.5" or "90+". Other text has no side."""
    if not (match := _BOUND.fullmatch(text)):
        return "", text
    return "<" if match["low"] else ">", match[2] or match[3]


def read_duration(text: str) -> float:
    """Seconds, from "3 days 22:30:58", "26:00:00", "1h 30m" or "P1DT2H"; NaN from other text."""
    if len(text) > 60 or not _DURATION.fullmatch(text):
        return math.nan
    try:
        # pandas knows "min", "hours" and "D", but not "mins", "hrs" and "d".
        duration = pd.Timedelta(re.sub(r"(min|hr|sec)s|(?<!n)d(?!a)", lambda m: m[1] or "D", text))
    except (ValueError, OverflowError):
        return math.nan
    return float(duration.to_timedelta64().astype("m8[us]").astype(float)) / 1e6


def split_unit(text: str) -> tuple[str, str] | None:
    """The number and the unit of "71.17 kg"."""
    match = _WITH_UNIT.fullmatch(text) if len(text) <= _LONGEST else None
    if match and not _NOT_UNITS.fullmatch(match[2]) and is_numeral(match[1]):
        return match[1], match[2]
    return None


def find_unit(spellings: Sequence[str], *, is_number: bool = False) -> str | None:
    """The unit that most of these carry, or DURATION if they are lengths of time in several.

    A suffix such as K or M may also be a unit or a seat's letter. It gives MULTIPLES only if the
    column `is_number` for certain, or has several such suffixes and a fraction, as in 1.2M.
    """
    some = spellings[:: 1 + len(spellings) // _UNIT_SAMPLE]
    sample = [split_bound(text)[1] for text in some if text != "0"]
    others = [text for text in sample if not is_numeral(text)]
    units = [parts[1] for parts in map(split_unit, others) if parts]
    key, count = max(Counter(map(_key, units)).items(), key=lambda item: item[1], default=("", 0))
    durations = sum(not math.isnan(read_duration(text)) for text in others)
    is_usual = others and max(count, durations) >= MOSTLY * len(sample)
    multiples = [match for match in map(_MULTIPLE.fullmatch, spellings) if match]
    suffixes = {match[2] for match in multiples}
    are_several = len({_POWERS[suffix.lower()] for suffix in suffixes}) > 1
    is_number |= are_several and any({*match[1]} & {*DECIMAL_MARKS} for match in multiples)
    are_powers = suffixes - {"m", "t"} and all(x.lower().rstrip(".") in _POWERS for x in units)
    if is_number and are_powers and (are_several or not is_usual):
        return MULTIPLES
    if not is_usual:
        return None
    return DURATION if durations > count else next(unit for unit in units if _key(unit) == key)


def currencies_in(numerals: Sequence[str]) -> tuple[str, ...]:
    """The currency signs and codes that these numbers carry."""
    text = " ".join(numerals).replace("\uff04", "$").replace(")", " ")
    return tuple(sorted({found.strip(" .") for found in re.findall(_CURRENCY, text)}))


def same_currency(first: str, second: str) -> bool:
    """Whether two signs or codes may mean one currency, as "$" and "USD" do."""
    return first == second or any({first, second} <= {*ways.split()} for ways in _SYNONYMS)


def unambiguous(number: str) -> str:
    """A float's text, padded (1.234 to 1.2340) so that its point cannot be read as thousands."""
    return number + "0" if MAYBE_THOUSANDS.match(number) else number


def _key(unit: str) -> str:
    """One form for "CC" and "cc", and for "year" and "years". Milli and mega stay apart."""
    unit = unit.rstrip(".")
    unit = unit.removesuffix("s") if len(unit) > 2 and "/" not in unit else unit
    return unit[0] + unit[1:].lower() if unit[:1] in "mM" and 0 < len(unit) <= 3 else unit.lower()
