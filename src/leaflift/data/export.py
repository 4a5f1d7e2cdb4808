"""Exporting query results as CSV, JSON, Parquet or xlsx."""

import datetime
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

import sqlglot
from sqlglot import exp
lazy import xlsxwriter
lazy from xlsxwriter.exceptions import FileCreateError, FileSizeError

from leaflift import limits
from leaflift.compiler import build
from leaflift.compiler.fragments import bind_sql
from leaflift.data import paths
from leaflift.data.formulas import escape_formula, escape_formula_text
from leaflift.engine.duckdb_engine import DuckDBEngine
from leaflift.errors import DataError, EngineError, OptionError

_COPY_OPTIONS = {"csv": "csv, header true", "json": "json, array true", "parquet": "parquet"}
_Type = exp.DataType.Type
_NON_TEXT_TYPES = (*exp.DataType.NUMERIC_TYPES, *exp.DataType.TEMPORAL_TYPES, _Type.BOOLEAN)
_XLSX_NATIVE_TYPES = (*exp.DataType.NUMERIC_TYPES, _Type.BOOLEAN, _Type.DATE)
_XLSX_MAX_ROWS = 1_048_575  # excluding the header
_XLSX_MAX_COLUMNS = 16_384
_XLSX_MAX_CHARACTERS = 32_767
_XLSX_INTEGER_LIMIT = 10**15  # a spreadsheet keeps 15 significant digits
_XLSX_MIN_MONTH = (1900, 3)  # spreadsheets misrepresent earlier dates
_XLSX_HINT = "Write .csv or .parquet instead."


def export_query(engine: DuckDBEngine, query: exp.Query | str, path: str | Path) -> None:
    """Write the rows of `query`, a tree or SQL text, in the format that `path`'s suffix names."""
    # DuckDB reads a file whose name appears in either kind of quotes.
    tokens = sqlglot.tokenize(query, read="duckdb") if isinstance(query, str) else []
    inputs = [x.text for x in tokens if x.text.lower().endswith(paths.OUTPUT_SUFFIXES)]
    paths.check_destination(path, inputs)
    file_format = Path(path).suffix.lower()[1:]
    with paths.write_atomically(path) as temporary_path:
        if file_format == "xlsx":
            _write_xlsx(engine, query, temporary_path)
        else:
            _copy_to_file(engine, query, file_format, temporary_path, str(path))


def write_rows(engine: DuckDBEngine, query: exp.Query | str, format: str, stream: TextIO) -> None:
    """Write the rows of `query` to `stream` as CSV or JSON, or nothing if `query` fails."""
    if format not in ("csv", "json"):
        raise OptionError(f"--format is csv or json, not {format!r}.")
    with (
        paths.translate_write_errors("the rows"),
        TemporaryDirectory(prefix="leaflift-") as directory,
    ):
        path = Path(directory, "rows")
        _copy_to_file(engine, query, format, path, f"the rows to {directory}")
        with path.open(encoding="utf-8", newline="") as text:
            shutil.copyfileobj(text, stream)
        stream.flush()


def _select_for_format(
    engine: DuckDBEngine, query: exp.Query | str, file_format: str
) -> exp.Select:
    """Return `query` with each column converted to what `file_format` can safely represent."""
    if isinstance(query, str):  # passed on unparsed; it may end in a comment
        query = exp.Subquery(this=exp.Var(this=query.rstrip().rstrip(";") + "\n"))
    if file_format == "parquet":
        return build.select_all(query.copy())
    projections: list[exp.Expr] = []
    for name, data_type in engine.get_columns(query.copy()).items():
        value: exp.Expr = build.column(name)
        if file_format == "csv" and data_type.this not in _NON_TEXT_TYPES:
            value = escape_formula(build.cast(value, "varchar"))
        elif file_format == "json" and data_type.this in (_Type.FLOAT, _Type.DOUBLE):
            value = bind_sql("case when isfinite($value) then $value end", value=value)
        elif file_format == "xlsx" and data_type.this not in _XLSX_NATIVE_TYPES:
            is_timestamp = data_type.this.name.startswith(("TIMESTAMP", "DATETIME"))
            value = build.cast(value, "timestamp" if is_timestamp else "varchar")
        projections.append(
            build.alias(value, escape_formula_text(name) if file_format == "csv" else name)
        )
    return build.select(projections, query.copy())


def _copy_to_file(
    engine: DuckDBEngine, query: exp.Query | str, file_format: str, path: Path, display_name: str
) -> None:
    rows = engine.render(_select_for_format(engine, query, file_format))
    target = engine.render(build.literal(str(path)))
    options = f"(format {_COPY_OPTIONS[file_format]}, use_tmp_file false)"
    try:
        engine.execute(" ".join(["copy (", rows, ") to", target, options]))
    except EngineError as error:
        if path.name not in str(error):
            raise
        cause = str(error).rpartition(": ")[2].partition('"')[0]  # it may be embedded in JSON
        raise DataError(f"Can't write {display_name}: {cause}.") from error


def _write_xlsx(engine: DuckDBEngine, query: exp.Query | str, path: Path) -> None:
    cells = _select_for_format(engine, query, "xlsx")
    names = [projection.alias for projection in cells.expressions]
    limits.require_within(len(names), _XLSX_MAX_COLUMNS, "columns for an xlsx file", DataError)
    with engine.scope_temporary_tables(), TemporaryDirectory(prefix="leaflift-") as directory:
        table = engine.materialize_query(cells.limit(_XLSX_MAX_ROWS + 1), "sheet")
        if (row_count := engine.count_rows(table.copy())) > _XLSX_MAX_ROWS:
            message = f"An xlsx sheet holds {_XLSX_MAX_ROWS:,} rows, and the result has more."
            raise DataError(f"{message} {_XLSX_HINT}")
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": directory})
        sheet = book.add_worksheet("Result")
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, row_count, len(names) - 1)
        try:
            _write_cells(book, sheet, names, _iterate_rows(engine, table))
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError that it wraps
        except FileSizeError as error:
            raise DataError(f"The result is too large for an xlsx file. {_XLSX_HINT}") from error
        finally:
            with suppress(OSError):  # left open on a full disk, it would print a second error
                sheet.row_data_fh.close()


def _iterate_rows(engine: DuckDBEngine, table: exp.Table) -> Iterator[tuple[Any, ...]]:
    statement = engine.render(build.select_all(table))
    with engine.trace_statement(statement):
        result = engine.connection.execute(statement)
        while batch := result.fetchmany(10_000):
            yield from batch


def _write_cells(book: Any, sheet: Any, names: list[str], rows: Iterator[tuple[Any, ...]]) -> None:
    """Write `names` and `rows`. Long integers and infinities become text; no text is a formula."""
    bold = book.add_format({"bold": True})
    date_styles = {
        datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
        datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
    }
    for column, name in enumerate(names):
        sheet.set_column(column, column, min(max(len(name) + 4, 19), 50))
        sheet.write_string(0, column, name, bold)
    for row, values in enumerate(rows, 1):
        for column, value in enumerate(values):
            if value is None or value != value:  # NULL or NaN
                continue
            if isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif _is_xlsx_number(value):
                sheet.write_number(row, column, value)
            elif isinstance(value, datetime.date) and (value.year, value.month) >= _XLSX_MIN_MONTH:
                sheet.write_datetime(row, column, value, date_styles[type(value)])
            elif len(text := str(value)) <= _XLSX_MAX_CHARACTERS:
                sheet.write_string(row, column, text)
            else:
                raise DataError(
                    f"An xlsx cell holds {_XLSX_MAX_CHARACTERS:,} characters, and "
                    f"{names[column]!r} in row {row:,} has more. {_XLSX_HINT}"
                )


def _is_xlsx_number(value: object) -> bool:
    if isinstance(value, int | Decimal):
        return -_XLSX_INTEGER_LIMIT < value < _XLSX_INTEGER_LIMIT
    return isinstance(value, float) and math.isfinite(value)
