"""Separating a file's data rows from its titles, header, units, subtotals and footer."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from leaflift import limits
from leaflift.data import conventions
from leaflift.data.conventions import is_match, is_number_like, is_number_or_date_like, match_all
from leaflift.data.formulas import unescape_formula_text
from leaflift.data.text_files import Record
from leaflift.errors import DataError, OptionError
from leaflift.names import format_list

MAX_TITLE_ROWS = 40
_UNIT = rf"[(\[].*[)\]]|[-%]|{conventions.CURRENCY}"
_SUBTOTAL_WORD = "(?i:sub[- ]?totals?|zwischensumme|teilergebnis|sous-total|subtotale|subtotaal)"
_TOTAL_WORD = (
    r"(?i:(?:grand )?totals?|sum|summe|gesamt(?:summe|ergebnis)?|totale|totaal|suma|summa|razem"
    rf"|total g(?:e|é)n(?:e|é)ral|Итого|合計|合计|{_SUBTOTAL_WORD})"
)
_TOTAL_LABEL = rf"{_TOTAL_WORD}(?::| ?\(.*\))?"
_ROW_COUNT = r"\(\d+ rows?(?: affected)?\)"
_FOOTNOTE = r"\(?\d+ (?i:rows?|records?)\b.*|(?i:source|notes?|generated|exported)[: ].*|# .*|```"

type Cells = Sequence[str]


@dataclass
class Layout:
    names: list[str]  # one for each field of a row, unique
    generated_names: set[str]  # of the columns whose header cell is blank
    header: Record
    first_data_line: int
    notes: list[str]


def find_layout(head: Sequence[Record], header_line: int | None, name: str) -> Layout:
    """Return the layout of the file `name`, detecting the header if `header_line` is None."""
    max_width = max((len(row.cells) for row in head), default=0)
    limits.require_within(max_width, limits.MAX_COLUMNS, f"columns in {name}", DataError)
    indexes = {row.line: index for index, row in enumerate(head) if any(row.cells)}
    if header_line is None:
        index = _find_header([row.cells for row in head], name)
    elif (index := indexes.get(header_line, -1)) < 0:
        raise OptionError(f"--header-row is {header_line}, but {name} has no column names there.")
    header, rows, notes = head[index], list(head[index + 1 :]), []
    if title_count := sum(line < header.line for line in indexes):
        titles = f"{title_count} rows" if title_count > 1 else "a row"
        notes.append(f"{name}: skipped {titles} above the column names in row {header.line}.")
    if len(rows) > 1 and any(rows[0].cells) and is_units_row(rows[0].cells):
        notes.append(f"{name}: skipped the units or dashes in row {rows.pop(0).line}.")

    cells = [unescape_formula_text(cell) for cell in _resize_header(header.cells, rows)]
    names = _deduplicate_names([cell or f"column_{i + 1}" for i, cell in enumerate(cells)])
    if renamed := [new for old, new in zip(cells, names, strict=True) if old and old != new]:
        notes.append(f"{name} repeats a column name. The repeats are named {format_list(renamed)}.")
    generated_names = {new for old, new in zip(cells, names, strict=True) if not old}
    first_line = rows[0].line if rows else header.line + 1 + "".join(header.cells).count("\n")
    return Layout(names, generated_names, header, first_line, notes)


def _find_header(rows: Sequence[Cells], name: str) -> int:
    """Return the index of the header: the last row of names above the numeric columns' values."""
    if not (indexes := [i for i, row in enumerate(rows) if any(row)]):
        raise DataError(f"{name} is empty.")
    counts = {i: count_non_empty(rows[i]) for i in indexes}
    widths = {i: _get_trimmed_width(rows[i]) for i in indexes}
    max_count, max_width = max(counts.values()), max(widths.values())
    candidates = [i for i in indexes if 2 * counts[i] > max_count or widths[i] == max_width]
    header = candidates[0]
    numeric = _find_numeric_columns([rows[i] for i in indexes if i > header][-10:])
    for index in (i for i in indexes[:MAX_TITLE_ROWS] if i > header and numeric):
        current, row = rows[header], rows[index]
        has_names = all(column < len(row) and _is_word(row[column]) for column in numeric)
        if not has_names or any(map(is_number_or_date_like, row)):
            if counts[index] > counts[header] or index in candidates[-len(candidates) // 2 :]:
                break
            continue
        extra_names = len(set(row) - {""}) - len(set(current) - {""})
        if is_units_row(row) or extra_names < 0:
            break
        if extra_names or not any(rows[index - 1]) or any(map(is_number_or_date_like, current)):
            header = index
        elif len(numeric) > 1 and row != current:
            raise DataError(
                f"{name}: rows {header + 1} and {index + 1} both look like column names. "
                "Say which it is, with --header-row."
            )
    if _is_data_row(rows[header], numeric):
        raise DataError(
            f"{name} has no column names: row {header + 1} holds values. Add a row of names, or "
            "point to one with --header-row."
        )
    return header


def is_units_row(row: Cells) -> bool:
    """Return whether `row` is like `,,EUR,(months),%`, or the `--,----` that sqlcmd prints."""
    if match_all("-*", row) and "--" in "".join(row):
        return True
    has_values = any(map(is_number_or_date_like, row))
    return not has_values and "" in row and match_all(_UNIT, filter(None, row))


def count_non_empty(row: Cells) -> int:
    return len(row) - row.count("")


def _get_trimmed_width(row: Cells) -> int:
    return next(width for width in range(len(row), 0, -1) if row[width - 1])


def _is_word(cell: str) -> bool:
    return bool(cell) and not is_number_or_date_like(cell) and not conventions.is_missing(cell)


def _find_numeric_columns(rows: Sequence[Cells]) -> list[int]:
    """Return the indexes of the columns that hold numbers or dates in the second half of `rows`."""
    sample = [row for row in rows[len(rows) // 2 :] if len(row) == len(rows[-1])]
    return [
        index
        for index, cells in enumerate(zip(*sample, strict=True))
        if any(map(is_number_or_date_like, cells)) and not any(map(_is_word, cells))
    ]


def _is_data_row(row: Cells, numeric_columns: Sequence[int]) -> bool:
    """Return whether `row` has values in `numeric_columns`, other than consecutive integers."""
    cells = [row[column] for column in numeric_columns if column < len(row) and row[column]]
    if not cells or not all(map(is_number_or_date_like, cells)):
        return False
    if len(cells) < 2 or not match_all(conventions.INTEGER, cells):
        return True
    return [int(cell) - int(cells[0]) for cell in cells] != list(range(len(cells)))


def _resize_header(header: Cells, rows: Sequence[Record]) -> list[str]:
    """Return `header` with trailing blanks added or removed to match the modal width of `rows`."""
    min_width = _get_trimmed_width(header)
    widths = Counter(len(row.cells) for row in rows if any(row.cells))
    width = max(widths, key=lambda x: (widths[x], x == len(header)), default=min_width)
    has_extra_values = any(any(cells[len(header) :]) for _, cells in rows if len(cells) == width)
    return (
        list(header) if width < min_width or has_extra_values else [*header, *[""] * width][:width]
    )


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with a suffix on each repeat. As in SQL, `id` and `ID` are the same name."""
    reserved, counts, unique_names = {name.lower() for name in names}, Counter[str](), []
    for name in names:
        counts[name.lower()] += 1
        unique = name
        while counts[name.lower()] > 1 and unique.lower() in reserved:
            unique = f"{name}_{counts[name.lower()]}" if unique == name else f"{unique}_"
        reserved.add(unique.lower())
        unique_names.append(unique)
    return unique_names


def count_footer_rows(rows: Sequence[Cells], width: int) -> int:
    """Return how many trailing `rows` of a `width`-column table are totals, footnotes or empty."""
    end = len(rows)
    while end and _is_footer(rows[end - 1], rows[: end - 1], width):
        end -= 1
    return len(rows) - end


def _is_footer(row: Cells, previous_rows: Sequence[Cells], width: int) -> bool:
    values = [cell for cell in row if cell]
    if not values or width < 2:
        return not values or is_match(_ROW_COUNT, values[0])
    label, column = values[0], row.index(values[0])
    if is_match(_TOTAL_LABEL, label):  # a label that recurs in its column is a category
        return is_total_row(row) and all(label not in x[column : column + 1] for x in previous_rows)
    if column > 0:
        return _is_unlabelled_total(row, list(filter(any, previous_rows)))
    follows_blank_row = [any(other) for other in previous_rows[-2:]] == [True, False]
    return len(values) == 1 and ((follows_blank_row and " " in label) or is_match(_FOOTNOTE, label))


def _is_unlabelled_total(row: Cells, previous_rows: Sequence[Cells]) -> bool:
    """Return whether each value in `row` is at least its column's sum over `previous_rows`."""
    if len(previous_rows) < 3 or not all(x[0] and len(x) >= len(row) for x in previous_rows):
        return False
    for index in (i for i, cell in enumerate(row) if cell):
        cells = [row[index], *filter(is_number_like, (other[index] for other in previous_rows))]
        if not (separators := conventions.find_decimal_separators(cells)):
            return False
        total, *terms = (conventions.parse_number(cell, separators[0]) for cell in cells)
        if not max(terms, default=total) < total >= 0.99 * sum(terms):  # tolerates rounding
            return False
    return True


def build_subtotal_pattern(delimiter: str) -> str:
    """Return the prefix pattern of a line whose first value is like `Subtotal` or `North Total`."""
    separator = re.escape(delimiter)
    return rf'^[ "{separator}]*(?:[^{separator}]*[ "])?{_TOTAL_WORD}(?:[ :("{separator}]|$)'


def is_total_row(row: Cells) -> bool:
    """Return whether `row` holds a label such as `North Total`, followed only by numbers."""
    label, *values = [cell for cell in row if cell] or [""]
    has_label = re.match(build_subtotal_pattern("\n"), label) is not None
    return has_label and all(is_number_like(cell) or cell == "-" for cell in values)


def is_subtotal(row: Cells, previous_row: Cells) -> bool:
    # A customer may be named Total, but has a key and the text values that `previous_row` has.
    lacks_value = any(
        previous and not cell and (index == 0 or not is_number_or_date_like(previous))
        for index, (cell, previous) in enumerate(zip(row, previous_row, strict=False))
    )
    return is_total_row(row) and (lacks_value or bool(re.search(_SUBTOTAL_WORD, " ".join(row))))
