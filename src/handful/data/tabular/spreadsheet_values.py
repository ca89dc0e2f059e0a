"""The type conversions that spreadsheets apply to CSV cells: booleans, numbers and dates."""

import math
import re
from collections import Counter

# Boolean literals of Excel and LibreOffice in their most common locales.
_TRUE_LITERALS = (
    "true wahr vrai verdadero verdadeiro vero waar sant sand sann tosi prawda pravda истина"
)
_FALSE_LITERALS = "false falsch faux falso onwaar falskt falsk usann epätosi fałsz nepravda ложь"
_BOOLEAN_BY_LITERAL = dict.fromkeys(_TRUE_LITERALS.split(), True) | dict.fromkeys(
    _FALSE_LITERALS.split(), False
)

_NUMBER = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+))(?:e([+-]?\d+))? ?(%?)", re.IGNORECASE)
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_DATE_CHARACTERS = re.compile(r"[\w\s/.,:-]{3,40}")
_DIGITS_AND_PUNCTUATION = re.compile(r"\W*\d[\W\d]*")
_DATE_WITH_MONTH_NAME = re.compile(r"\d+\W+[^\W\d]{3,5}[\W\d]*|[^\W\d]{3,5}\W+\d+|\d+[年月년월].*")


def parse_boolean(cell: str) -> bool | None:
    """Return the value of a localised TRUE or FALSE cell, or None for other text."""
    return _BOOLEAN_BY_LITERAL.get(cell.lower())


def parse_number(cell: str) -> float | None:
    """Return the value of a numeric cell, which may have a decimal comma or a percent sign."""
    if match := _NUMBER.fullmatch(cell):
        digits, exponent, percent = match.groups()
        return float(f"{digits.replace(',', '.')}e{exponent or 0}") / (100 if percent else 1)
    return None


def is_known_conversion(text: str, cell: str) -> bool:
    """Return whether a spreadsheet can convert `text` to `cell`, as 007 to 7 or 1-2 to 02-Jan."""
    if text.lower() in ("true", "false"):
        return parse_boolean(text) == parse_boolean(cell)
    original_value, cell_value = parse_number(text), parse_number(cell)
    if original_value is not None and cell_value is not None:
        # Long numbers are rounded: to 15 digits, or to as few as three when given an exponent.
        is_rounded = "e+" in cell.lower() or "e-" in cell.lower()
        return math.isclose(original_value, cell_value, rel_tol=5e-3 if is_rounded else 1e-14)
    if original_value is not None and re.fullmatch(r"\d{1,2}\.\d{1,2}", text):
        text = text.replace(".", "-")  # Where the decimal mark is a comma, 1.5 is the first of May.
    components = _parse_date_components(text)
    return components is not None and components <= (_parse_date_components(cell) or Counter())


def is_possible_conversion(text: str, cell: str) -> bool:
    """Return whether `cell` may be a localised date, currency or fraction format of `text`.

    This test is less strict than `is_known_conversion`.
    """
    is_convertible = not text.isdigit() and (
        _DIGITS_AND_PUNCTUATION.fullmatch(text) or _parse_date_components(text)
    )
    return bool(
        is_convertible
        and (_DIGITS_AND_PUNCTUATION.fullmatch(cell) or _DATE_WITH_MONTH_NAME.fullmatch(cell))
    )


def _parse_date_components(text: str) -> Counter[int] | None:
    """Return the multiset of a date's numbers, with years modulo 100; None if it is not a date."""
    if not _DATE_CHARACTERS.fullmatch(text) or parse_number(text) is not None:
        return None
    components = []
    for word in re.findall(r"[0-9]+|[^\W0-9]+", text.lower()):
        months = [n for n, name in enumerate(_MONTHS, 1) if len(word) > 2 and name.startswith(word)]
        if word.isascii() and word.isdigit():
            components.append(int(word) % 100)
        elif months:
            components.append(months[0])
        elif word not in ("am", "pm"):
            return None
    return Counter(components) if len(components) > 1 else None
