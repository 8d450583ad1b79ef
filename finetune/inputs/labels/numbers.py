"""Numbers as people write them: 1.5, 1,5, 1 234,5, 1,234.5 and 1.5E+00."""

import math
import re
import unicodedata
from collections.abc import Iterable


def _pattern(point: str, grouping: str) -> re.Pattern[str]:
    integer = rf"[1-9]\d{{0,2}}(?:[{grouping} '\N{{RIGHT SINGLE QUOTATION MARK}}]\d{{3}})+|\d+"
    return re.compile(rf"[-+]?(?:(?:{integer})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_WITH_POINT = _pattern(".", ",")
_WITH_COMMA = _pattern(",", ".")


def parse_number(text: str, decimal_comma: bool = False) -> float | None:
    """None unless `text` is a finite number."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    if not (_WITH_COMMA if decimal_comma else _WITH_POINT).fullmatch(text):
        return None
    text = text.replace(".", "").replace(",", ".") if decimal_comma else text
    value = float(re.sub(r"[^-+\d.eE]", "", text))
    return value if math.isfinite(value) else None


def is_number(text: str) -> bool:
    return parse_number(text) is not None or parse_number(text, decimal_comma=True) is not None


def uses_decimal_comma(column: Iterable[str]) -> bool | None:
    """Decided by the unambiguous values. None if there are none, and the column has a value such as 1,250."""
    points, commas, has_comma = 0, 0, False
    for text in column:
        with_point, with_comma = parse_number(text), parse_number(text, decimal_comma=True)
        if with_point is not None and with_comma is None:
            points += 1
        elif with_point is None and with_comma is not None:
            commas += 1
        has_comma |= "," in text and with_point is not None
    if has_comma and not points and not commas:
        return None
    return commas > points
