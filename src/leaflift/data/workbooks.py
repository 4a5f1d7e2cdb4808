"""Reading spreadsheets as the text that an equivalent CSV file would hold.

Calamine reads the values. Formulas and number formats come from the XML of an xlsx file.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from io import BytesIO
from pathlib import Path
lazy from xml.etree import ElementTree
lazy from zipfile import ZipFile

lazy import python_calamine as calamine

from leaflift.data.conventions import PADDING, is_match
from leaflift.data.layout import is_total_row
from leaflift.data.text_files import Record, normalize_unicode
from leaflift.errors import DataError, OptionError
from leaflift.names import find_name, format_list, suggest_name

_XLSX_SUFFIXES = (".xlsx", ".xlsm")
_MIN_SIZE_RATIO = 4  # of the data sheet's cell count to that of a cover, legend or pivot table
# The end of a formula whose cached result is absent or 0. Without a match, no XML is parsed.
_UNCACHED_FORMULA = rb"f>(?<!<f>)(?!<v>(?!0?<))"
_PERCENT_FORMAT_IDS = ("9", "10")  # built in: 0% and 0.00%


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (*_XLSX_SUFFIXES, ".xlsb", ".xls", ".ods")


@contextmanager
def open_workbook(path: Path) -> Iterator[calamine.CalamineWorkbook]:
    try:
        with calamine.CalamineWorkbook.from_path(path) as book:
            yield book
    except (calamine.CalamineError, OSError) as error:
        raise DataError(f"Can't read the workbook {path}: {error}.") from error


def load_visible_sheets(book: calamine.CalamineWorkbook) -> list[calamine.CalamineSheet]:
    """Return the visible, non-empty worksheets of `book`."""
    expected = (calamine.SheetVisibleEnum.Visible, calamine.SheetTypeEnum.WorkSheet)
    names = [sheet.name for sheet in book.sheets_metadata if (sheet.visible, sheet.typ) == expected]
    sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    return [sheet for sheet in sheets if sheet.height]


def select_sheet(
    book: calamine.CalamineWorkbook, requested: str | None, path: Path
) -> calamine.CalamineSheet:
    """Return the sheet with the `requested` name or 1-based index, or else the dominant sheet."""
    if requested is not None:
        names_by_index = {str(index): name for index, name in enumerate(book.sheet_names, 1)}
        if name := find_name(requested, book.sheet_names) or names_by_index.get(requested):
            return book.get_sheet_by_name(name, load_merged_cells=False)
        hint = suggest_name(requested, book.sheet_names)
        raise OptionError(f"{path} has no sheet {requested!r}. {hint}")
    if not (sheets := load_visible_sheets(book)):
        raise DataError(f"{path} is empty.")
    tables = [sheet for sheet in sheets if sheet.width > 1 and sheet.height > 1] or sheets
    max_size = max(sheet.height * sheet.width for sheet in tables)
    candidates = [x for x in tables if x.height * x.width * _MIN_SIZE_RATIO > max_size]
    if len(candidates) > 1:
        names = format_list(sheet.name for sheet in candidates)
        raise DataError(f"{path} has data on the sheets {names}. Pick one with --sheet.")
    return candidates[0]


def iterate_records(sheet: calamine.CalamineSheet) -> Iterator[Record]:
    rows: Iterable[Sequence[object]] = sheet.iter_rows(preserve_errors=True) if sheet.height else ()
    for row_number, row in enumerate(rows, 1):
        yield Record(row_number, list(map(format_cell, row)))


def format_cell(value: object) -> str:
    if value is None or value != value:  # NULL or NaN
        return ""
    if isinstance(value, str):
        return normalize_unicode(value).strip(PADDING).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float | Decimal):
        value = float(value)
        if value.is_integer() and abs(value) < 1e18:
            return str(int(value))
        text = repr(value)  # a trailing zero keeps 1.234 from being read as 1234
        return (
            f"{text}0" if text[-4:-3] == "." and is_match(r"-?[1-9]\d{0,2}\.\d{3}", text) else text
        )
    return str(getattr(value, "value", value))  # a date, or an error such as #REF!


def read_displayed_records(path: Path, sheet: calamine.CalamineSheet) -> list[Record]:
    """Return the records of `sheet`, in which a cell that displays as 10% is `10%`, not `0.1`."""
    records = list(iterate_records(sheet))
    if path.suffix.lower() not in _XLSX_SUFFIXES:
        return records
    sheet_xml, styles = _read_xlsx_parts(path, sheet.name, "styles.xml")
    format_ids = {*_PERCENT_FORMAT_IDS} | {
        number_format.get("numFmtId")
        for number_format in styles.iterfind("{*}numFmts/{*}numFmt")
        if "%" in re.sub(r'"[^"]*"|[\\_*].', "", number_format.get("formatCode", ""))  # no literal
    }
    cell_styles = enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
    style_ids = {str(index) for index, style in cell_styles if style.get("numFmtId") in format_ids}
    for cell in _iterate_cells(sheet_xml) if style_ids else ():
        if cell.get("s") in style_ids and cell.get("t", "n") == "n" and cell.findtext("{*}v"):
            assert sheet.end is not None
            row, column = _parse_reference(cell.attrib["r"])
            cells, index = records[row - 1].cells, column - sheet.end[1] - 2  # a negative index
            cells[index] = format_cell(Decimal(cells[index]).scaleb(2)) + "%"
    return records


def require_calculated_formulas(
    path: Path, sheet_name: str, records: Iterable[Record], header_row: int
) -> None:
    """Raise for a formula without a cached result, except above `header_row` or in a totals row."""
    if path.suffix.lower() not in _XLSX_SUFFIXES:
        return
    sheet_xml, workbook = _read_xlsx_parts(path, sheet_name, "workbook.xml")
    if not re.search(_UNCACHED_FORMULA, sheet_xml):
        return
    # XlsxWriter stores 0 as each result, and asks the spreadsheet application to recalculate.
    is_stale = any(x.get("fullCalcOnLoad") in ("1", "true") for x in workbook.iterfind("{*}calcPr"))
    total_rows = {line for line, cells in records if is_total_row(cells)}
    for cell in (cell for cell in _iterate_cells(sheet_xml) if cell.find("{*}f") is not None):
        result, reference = cell.findtext("{*}v", ""), cell.attrib["r"]
        is_uncalculated = (not result and cell.get("t") != "str") or (is_stale and result == "0")
        row = _parse_reference(reference)[0]
        if is_uncalculated and row >= header_row and row not in total_rows:
            raise DataError(
                f"{path}, sheet {sheet_name!r}: cell {reference} holds a formula that was never "
                "calculated. Recalculate and save the workbook in a spreadsheet application, or "
                "write the value."
            )


def _parse_reference(reference: str) -> tuple[int, int]:
    """Return the 1-based row and column of a `reference` such as D2."""
    letters, column = reference.rstrip("0123456789"), 0
    for letter in letters:
        column = 26 * column + ord(letter) - ord("A") + 1
    return int(reference[len(letters) :]), column


def _read_xlsx_parts(path: Path, sheet_name: str, member: str) -> tuple[bytes, ElementTree.Element]:
    """Return the unparsed XML of the sheet `sheet_name`, and the parsed archive `member`."""
    with ZipFile(path) as archive:

        def read_member(suffix: str) -> bytes:
            names = (name for name in archive.namelist() if name.lower().endswith(suffix.lower()))
            return next(map(archive.read, names), b"<absent/>")

        sheets = ElementTree.fromstring(read_member("workbook.xml")).iterfind("{*}sheets/{*}sheet")
        sheet = next(sheet for sheet in sheets if sheet.get("name") == sheet_name)
        relation_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        relations = ElementTree.fromstring(read_member("workbook.xml.rels"))
        target = next(x.attrib["Target"] for x in relations if x.get("Id") == relation_id)
        return read_member(target.lstrip("/")), ElementTree.fromstring(read_member(member))


def _iterate_cells(sheet_xml: bytes) -> Iterator[ElementTree.Element]:
    for _, element in ElementTree.iterparse(BytesIO(sheet_xml)):
        if element.tag.endswith("}row"):
            yield from (cell for cell in element if "r" in cell.attrib)
            element.clear()
