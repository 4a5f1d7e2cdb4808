"""The syntax of numbers, dates and missing values, as patterns valid in both Python and DuckDB."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from leaflift.errors import OptionError

PADDING = " \t\r\n\u00a0"
DECIMAL_SEPARATORS = (".", ",")
# A leading zero, a leading plus or more than 18 digits indicate an id or a phone number.
INTEGER = r"-?(?:0|[1-9]\d{0,17})"
SHORT_INTEGER = r"-?(?:0|[1-9]\d{0,8})"
_MAX_DOUBLE_DIGITS = 16  # before a fraction: a DOUBLE would round a longer id, so it stays text
CURRENCY = (
    "US\\$|[ACR]\\$|[$€£¥₹₩₽₺]|zł|Kč|kr|USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR|SEK|NOK|DKK|PLN|BRL"
)
_SPACE = "[ \u00a0\u202f]"
_NUMBER_LIKE = rf"(?:[-+−(.,'’]|{_SPACE}|{CURRENCY})*\d(?:[-+\d).,'’%eE]|{_SPACE}|{CURRENCY})*"
_DATE_LIKE = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:[ T]\d.*)?"
_MISSING = (
    r"(?i: +|na|n/a|n\.a\.|<na>|null|none|nan|nat|--?|\?|\.|\\N|0000-00-00"
    r"|#(?:n/a|nv|div/0!|value!|ref!|name\?|num!|null!))"
)

ISO_FORMAT = "%Y-%m-%d"
TIME_FORMATS = (" %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
ISO_TIME = r"[ T](?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d{1,9})?)?"
TIME_ZONE = r" ?(Z|UTC|GMT|[-+][01]\d(?::?[0-5]\d)?)"
_MONTHS = "january|february|march|april|may|june|july|august|september|october|november|december"
_DIRECTIVE_PATTERNS = {
    "%H": r"[01]?\d|2[0-3]",
    "%I": "0?[1-9]|1[0-2]",
    "%M": r"[0-5]\d",
    "%S": r"[0-5]\d",
    "%f": r"\d{1,6}",
    "%p": "[AaPp][Mm]",
    "%d": r"0?[1-9]|[12]\d|3[01]",
    "%m": "0?[1-9]|1[0-2]",
    "%b": "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)",
    "%B": f"(?i:{_MONTHS})",
    "%Y": r"[1-9]\d{3}",
    "%y": r"\d\d",
}


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def match_all(pattern: str, cells: Iterable[str]) -> bool:
    return all(map(_compile_pattern(pattern).fullmatch, cells))


def is_match(pattern: str, cell: str) -> bool:
    return _compile_pattern(pattern).fullmatch(cell) is not None


def is_missing(cell: str) -> bool:
    """Return whether `cell` is a marker such as NA, which is NULL among numbers and dates."""
    return is_match(_MISSING, cell)


def is_number_like(cell: str) -> bool:
    return is_match(_NUMBER_LIKE, cell)


def is_number_or_date_like(cell: str) -> bool:
    return is_number_like(cell) or is_match(_DATE_LIKE, cell)


def has_separator(cell: str) -> bool:
    return "." in cell or "," in cell


def split_header_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, without a bracketed unit as in `Cost (EUR)`."""
    return re.findall(r"[^\W_]+", re.sub(r"[(\[].*[)\]]\s*$", "", name).lower())


def build_canonical_number_pattern(decimal_separator: str) -> str:
    """Return the pattern of machine-written numbers, such as -12.5 or 1e-06."""
    return rf"{SHORT_INTEGER}(?:{re.escape(decimal_separator)}\d+)?(?:e[-+]\d\d)?"


def build_float_pattern(decimal_separator: str) -> str:
    """Return the pattern of floating-point literals, including .5, +3, 1E6 and inf."""
    integer = rf"\d{{1,{_MAX_DOUBLE_DIGITS}}}"
    fraction = rf"(?:{integer}\.\d*|\.\d+)" if decimal_separator == "." else rf"(?:{integer})?,\d+"
    digits = rf"[-+]?{fraction}|{INTEGER}|\+(?:0|[1-9]\d{{0,5}})"
    return rf"(?:(?:{digits})(?:[eE][-+]?\d{{1,3}})?|[-+]?(?i:inf|infinity))"


def build_formatted_number_pattern(
    decimal_separator: str, cells: Sequence[str], is_integer: bool = False
) -> str:
    """Return the pattern of numbers such as $1,200.50 or (300), in the first currency of `cells`.

    DuckDB's `thousands` option is no substitute: it ignores positions, and reads 1,5 as 15.
    """
    point, thousands = (r"\.", ",") if decimal_separator == "." else (",", r"\.")
    grouped = rf"[1-9]\d{{0,2}}(?:(?:{thousands}|{_SPACE}|['’])\d{{3}}){{1,5}}"
    lakhs = r"|[1-9]\d?(?:,\d\d){1,5},\d{3}" if decimal_separator == "." else ""
    max_digits = 18 if is_integer else _MAX_DOUBLE_DIGITS
    amount, forms = rf"(?:{grouped}{lakhs}|0|[1-9]\d{{0,{max_digits - 1}}})", [INTEGER]
    if not is_integer:
        amount = rf"(?:{amount}(?:{point}\d+)?|{point}\d+)"
        forms = [build_float_pattern(decimal_separator), rf"[-+−]?{amount}{_SPACE}?%"]
    if currency := _compile_pattern(CURRENCY).search(" ".join(cells)):
        symbol, is_code = re.escape(currency[0]), currency[0].isupper() and currency[0].isalpha()
        prefix = symbol + _SPACE + ("" if is_code else "?")  # EUR10 is a product code
        forms.append(rf"{prefix}(?:[-−]{amount}|\({amount}\))")
        amount = rf"(?:{prefix})?{amount}(?:{_SPACE}?{symbol})?"
    return "(?:" + "|".join([*forms, rf"[-−]?{amount}", rf"\({amount}\)", f"{amount}-"]) + ")"


def find_decimal_separators(cells: Sequence[str]) -> list[str]:
    """Return the decimal separators under which all `cells` are numbers in one currency."""
    if not match_all(f"{_NUMBER_LIKE}|{build_float_pattern('.')}", cells):
        return []
    return [
        x for x in DECIMAL_SEPARATORS if match_all(build_formatted_number_pattern(x, cells), cells)
    ]


def parse_number(cell: str, decimal_separator: str) -> float:
    """Return the value of `cell`, which must match `build_formatted_number_pattern`."""
    if is_match(build_float_pattern(decimal_separator), cell):
        return float(cell.replace(",", "."))
    digits = re.sub(rf"[^0-9{decimal_separator}]", "", cell).replace(",", ".")
    return float(("-" if re.search("[-−(]", cell) else "") + digits + ("e-2" * ("%" in cell)))


@dataclass(frozen=True)
class NumberLocale:
    """The evidence in one file for the decimal separator of an ambiguous number such as 1.234."""

    delimiter: str = ","
    observed_separators: frozenset[str] = frozenset()  # of the file's unambiguous numbers
    requested_separator: str | None = None

    def __post_init__(self) -> None:
        if self.requested_separator not in (None, *DECIMAL_SEPARATORS):
            raise OptionError(f"--decimal is '.' or ',', not {self.requested_separator!r}.")

    def resolve_separator(self, cell: str) -> str | None:
        """Return the decimal separator of `cell`, or None if it remains ambiguous."""
        if self.requested_separator:
            return self.requested_separator
        if self.observed_separators == {","}:  # between comma delimiters, 1,5 may be a list
            return None if self.delimiter == "," else ","
        if self.observed_separators:
            return "." if self.observed_separators == {"."} else None
        return "." if self.delimiter == "," or (self.delimiter != ";" and "." in cell) else None


def describe_ambiguous_number(cell: str) -> str:
    return (
        f"{cell!r} may have a decimal mark or a thousands separator. Say which character is "
        "the decimal mark, with --decimal . or --decimal ,"
    )


def has_time_directive(date_format: str) -> bool:
    return "%H" in date_format or "%I" in date_format


def translate_format(date_format: str) -> str:
    """Return the pattern of a strptime format. It bounds each field but ignores month lengths."""
    pattern = ""
    for token in re.findall("%.|.", date_format, re.DOTALL):
        if token[0] == "%" and token not in _DIRECTIVE_PATTERNS:
            raise OptionError(f"--date-format has {token!r}. Use {' '.join(_DIRECTIVE_PATTERNS)}.")
        pattern += f"(?:{_DIRECTIVE_PATTERNS[token]})" if token[0] == "%" else re.escape(token)
    # strptime doesn't require zero padding, and would accept the version 1.2.10, and 2024111.
    is_padded = date_format == "%d.%m.%y" or re.search("%[dmYy]%[dmYy]", date_format)
    return pattern.replace("0?", "0") if is_padded else pattern


@cache
def build_date_pattern(date_format: str, allow_time: bool = True) -> str:
    """Return the pattern of `date_format` or ISO 8601: workbooks mix text and native dates."""
    if "%y" not in date_format.lower():
        raise OptionError(f"--date-format is a pattern such as %d/%m/%Y, not {date_format!r}.")
    iso_pattern = translate_format(ISO_FORMAT) + (f"(?:{ISO_TIME})?" if allow_time else "")
    if date_format == ISO_FORMAT:
        return iso_pattern
    pattern = translate_format(date_format)
    if allow_time and not has_time_directive(date_format):
        pattern += f"(?:{'|'.join(map(translate_format, TIME_FORMATS))})?"
    return f"(?:{pattern}|{iso_pattern})"
