"""Caller-supplied facts about an input file. Whatever is omitted is inferred from the file."""

from collections.abc import Collection
from typing import NamedTuple, TypedDict


class ReadOptions(TypedDict, total=False):
    sheet: str  # a name, or a 1-based index
    encoding: str  # any Python codec, such as cp1252
    delimiter: str  # one character, or "tab"
    decimal: str  # the decimal separator: "." or ","
    date_format: str  # a strptime format, such as %d/%m/%Y
    header_row: int  # the 1-based line or sheet row of the column names


class Roles(NamedTuple):
    """Constraints on type inference, by column name."""

    text_columns: Collection[str] = ()  # never converted
    key_column: str | None = None  # converted only if it holds integers
    numeric_columns: Collection[str] = ()  # a non-numeric value is an error


NO_ROLES = Roles()
