"""The part of the C export that reads text: the levels of categories, and the terms of texts."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from dubito.data.categories import CategoryColumn, loosest_form
from dubito.data.cells import spell
from dubito.data.numerals import HALF_WIDTH
from dubito.data.table import TableSchema
from dubito.data.terms import EMPTY, UNKNOWN
from dubito.data.text import CHARACTERS_PER_WORD, EDGE, FOREIGN, PREFIX, SUFFIX, TextColumn, blanks

TEXT = "const char *"

_RULE = {"edge": EDGE, "foreign": FOREIGN, "prefix": PREFIX, "suffix": SUFFIX}
_RULE |= {"empty": EMPTY, "unknown": UNKNOWN}

_FINDING = """
typedef struct { const char *text; int code; } entry;

/* The code of `text` among entries in the order of their bytes, or -1. */
static int find(const entry *entries, int count, const char *text) {
    while (count > 0) {
        const entry *middle = entries + count / 2;
        const unsigned char *a = (const unsigned char *)text;
        const unsigned char *b = (const unsigned char *)middle->text;
        while (*a && *a == *b) a++, b++;
        if (*a == *b) return middle->code;
        entries = *a > *b ? middle + 1 : entries;
        count = *a > *b ? (count - 1) / 2 : count / 2;
    }
    return -1;
}
"""
_LEVELS = """
{tables}
/* Writes `text` with single inner spaces and decomposed accents and, if `loosely`, in lower case.
 * It gives 0 if that is longer than any level. */
static int normalise(const char *text, int loosely, char *form) {{
    int length = 0, spaced = 0;
    while (*text) {{
        char character[5] = {{0}};
        const char *part = character;
        int bytes = 0, known;
        do character[bytes++] = *text++; while (bytes < 4 && (*text & 0xC0) == 0x80);
        known = find(characters, {characters}, character);
        if (known >= 0) part = forms[2 * known + loosely];
        for (; *part; part++) {{
            if (*part == ' ') {{ spaced = length > 0; continue; }}
            if (length + spaced >= {longest}) return 0;
            if (spaced) form[length++] = ' ';
            form[length++] = *part;
            spaced = 0;
        }}
    }}
    form[length] = 0;
    return 1;
}}

/* The `exact` spellings come first in `entries`, and then the `loose` ones. */
static int code_of(const char *text, const entry *entries, int exact, int loose, int unknown) {{
    char form[{longest} + 1];
    int code = find(entries, exact, text ? text : "");
    if (code < 0 && text && normalise(text, 0, form)) code = find(entries, exact, form);
    if (code < 0 && text && normalise(text, 1, form)) code = find(entries + exact, loose, form);
    return code < 0 ? unknown : code;
}}
"""
_TERMS = """
{tables}
/* The id of each of the first words, of the pair that it ends, and of any pieces of it. */
static void terms_{number}(const char *text, double *slots) {{
    char line[{size}], *before = line, *word = line + 2, *end = word;
    line[0] = '{edge}', line[1] = ' ';
    if (!text || find(blanks_{number}, {blanks}, text) >= 0) text = "";
    for (int n = 0; *text && n < {most}; n++) {{
        char character[5] = {{0}};
        int bytes = 0, known;
        do character[bytes++] = *text++; while (bytes < 4 && (*text & 0xC0) == 0x80);
        known = find(letters_{number}, {letters}, character);
        for (const char *part = known < 0 ? "{foreign}" : forms_{number}[known]; *part; part++)
            if (*part != ' ' || end[-1] != ' ') *end++ = *part;
    }}
    if (end[-1] != ' ') *end++ = ' ';
    for (int i = 0; i < {slots}; i++) slots[i] = {empty};
    for (int i = 0; i < {slots} && word < end; i += {kinds}) {{
        static const int firsts[] = {{{firsts}}};
        char *stop = word, *head = word, *tail;
        while (*stop != ' ') stop++;
        tail = stop;
        for (int n = 0; n < {prefix} && head < stop; n++) while ((*++head & 0xC0) == 0x80) {{}}
        for (int n = 0; n < {suffix} && tail > word; n++) while ((*--tail & 0xC0) == 0x80) {{}}
        char *const starts[] = {{word, before, word, tail}};
        char *const stops[] = {{stop, stop, head, stop}};
        for (int k = 0; k < {kinds}; k++) {{
            const char kept = *stops[k];
            int id;
            *stops[k] = 0;
            id = find(ids_{number} + firsts[k], firsts[k + 1] - firsts[k], starts[k]);
            *stops[k] = kept;
            slots[i + k] = id >= 0 ? id : k ? {empty} : {unknown};
        }}
        before = word, word = stop + 1;
    }}
}}
"""


class Reading(NamedTuple):
    """How the members of a row become the graph's input."""

    functions: str
    statements: list[str]  # that fill `cells`
    stack: int  # bytes

    @classmethod
    def of(cls, table: TableSchema, members: Mapping[str, str]) -> "Reading":
        """`members` are the expressions for the table's columns."""
        levels, codes = _levels(table, members)
        values = [members[x.name] for x in table.measured if not x.slots] + codes
        statements = [f"double cells[{table.value_count}];"]
        statements += (f"cells[{i}] = {value};" for i, value in enumerate(values))
        functions, start, longest = [levels], len(values), 0
        for number, column in enumerate(table.texts):
            function, size = _terms(number, column, table.missing)
            functions.append(function)
            statements.append(f"terms_{number}({members[column.name]}, cells + {start});")
            start, longest = start + column.slots, max(longest, size)
        source = "".join(functions)
        return cls(source and _FINDING + source, statements, 8 * table.value_count + longest)


def utf8(text: str) -> bytes:
    """Modified UTF-8, as in Java: NUL takes two bytes, since a zero would end a C string."""
    return text.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")


def quoted(text: str) -> str:
    """A string literal that is also safe inside a comment: no quote, star, slash or trigraph."""
    return '"' + re.sub(rb"[^\w .,:=+-]", lambda x: b"\\%03o" % x[0][0], utf8(text)).decode() + '"'


def strings(name: str, texts: Iterable[str]) -> str:
    """The C definition of an array of strings."""
    return f"static {TEXT}const {name}[] = {{{', '.join(map(quoted, texts))}}};\n"


def _terms(number: int, column: TextColumn, markers: tuple[str, ...]) -> tuple[str, int]:
    """The function that reads one text, and the bytes of its line."""
    forms, most = column.characters(), CHARACTERS_PER_WORD * column.length
    size = most * max(len(utf8(form)) for form in (FOREIGN, *forms.values())) + len(f"{EDGE}  ")
    tables = [
        _entries(f"blanks_{number}", blanks(markers)),
        _entries(f"letters_{number}", {letter: i for i, letter in enumerate(forms)}),
        strings(f"forms_{number}", forms.values()),
        _entries(f"ids_{number}", *column.ids),
    ]
    function = _TERMS.format(
        tables="".join(tables),
        number=number,
        size=size,
        most=most,
        blanks=len(blanks(markers)),
        letters=len(forms),
        slots=column.slots,
        kinds=len(column.ids),
        firsts=", ".join(map(str, accumulate(map(len, column.ids), initial=0))),
        **_RULE,
    )
    return function, size


def _levels(table: TableSchema, members: Mapping[str, str]) -> tuple[str, list[str]]:
    """The functions and tables that read categories, and an expression for each one's code."""
    tables, codes, letters, longest = [], [], set[str](), 0
    for number, column in enumerate(table.categories):
        spellings = column.spellings(table.missing)
        exact, loose = _lookups(column, spellings)
        tables.append(_entries(f"levels_{number}", exact, loose))
        counts = f"{len(exact)}, {len(loose)}, {column.new_code}"
        codes.append(f"code_of({members[column.name]}, levels_{number}, {counts})")
        letters.update(*spellings)
        longest = max(longest, *(len(utf8(text)) for text in (*exact, *loose)))
    if not tables:
        return "", []
    letters |= {*_spaces(), *map(chr, HALF_WIDTH), *map(str.swapcase, letters)}
    forms = {x: (_form(x), _form(x, loosely=True)) for x in sorted(letters) if len(x) == 1}
    forms = {letter: both for letter, both in forms.items() if both != (letter, letter)}
    tables.append(_entries("characters", {letter: i for i, letter in enumerate(forms)}))
    tables.append(strings("forms", (form for both in forms.values() for form in both)))
    return _LEVELS.format(tables="".join(tables), characters=len(forms), longest=longest), codes


def _lookups(column: CategoryColumn, spellings: Mapping[str, int]) -> list[dict[str, int]]:
    """The codes of the texts that are looked up as they are, and those of the loosest forms."""
    alike = defaultdict[str, dict[str, int]](dict)
    for text, code in spellings.items():
        alike[_form(text, loosely=True)][text] = code
    exact = {text: spellings[text] for text in ("", *column.levels, *column.pooled)}
    loose = {}
    for form, codes in alike.items():
        code, *others = {*codes.values()}
        if others:  # as for levels that differ only in case
            exact |= {_form(text): code for text, code in codes.items()}
        elif code != column.new_code:
            loose[form] = code
    return [exact, loose]


def _form(text: str, *, loosely: bool = False) -> str:
    """What the C function `normalise` makes of a text. A lone space stays one."""
    if text.isspace() and len(text) == 1:
        return " "
    letters = "".join(map(_loosest, spell(text))) if loosely else spell(text)
    return unicodedata.normalize("NFD", letters)


_loosest = cache(loosest_form)


@cache
def _spaces() -> list[str]:
    """The characters that `spell` takes for a space, or for nothing."""
    return [x for x in map(chr, range(0x10000)) if not spell(x)]


def _entries(name: str, *parts: Mapping[str, int]) -> str:
    pairs = (f"{{{quoted(x)}, {part[x]}}}" for part in parts for x in sorted(part, key=utf8))
    return f"static const entry {name}[] = {{\n    " + ",\n    ".join(pairs) + "};\n"
