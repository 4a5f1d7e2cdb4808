from dataclasses import dataclass

import duckdb
import pytest

from leaflift.compiler import build
from leaflift.data.loading import read_file
from leaflift.data.options import Roles
from leaflift.engine.duckdb_engine import DuckDBEngine


@dataclass
class LoadedTable:
    types: dict
    rows: list
    notes: list

    def get_column(self, name):
        return [row[list(self.types).index(name)] for row in self.rows]


@pytest.fixture(scope="module")
def engine():
    engine = DuckDBEngine(duckdb.connect(config={"threads": 2}), owns_connection=True)
    yield engine
    engine.close()


@pytest.fixture
def save_file(tmp_path):
    """Return a function that writes `content` verbatim and returns the path."""

    def write_file(content, name="file.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write_file


@pytest.fixture
def save_workbook(tmp_path):
    """Return a function that writes `sheets`, rows by sheet name, and returns the path."""
    import xlsxwriter

    def write_file(sheets, name="book.xlsx", origin=(0, 0)):
        with xlsxwriter.Workbook(tmp_path / name, {"default_date_format": "dd/mm/yyyy"}) as book:
            for sheet_name, rows in sheets.items():
                sheet = book.add_worksheet(sheet_name)
                for i, row in enumerate(rows):
                    sheet.write_row(origin[0] + i, origin[1], row)
        return str(tmp_path / name)

    return write_file


@pytest.fixture
def load_file(engine):
    """Return a function that loads `pattern` in a transaction, as a command does."""

    def read_table(pattern, text_columns=(), key=None, numbers=(), **options):
        notes = []
        with engine.scope_temporary_tables(), engine.transaction():
            source = read_file(
                engine,
                str(pattern),
                options,
                warn=notes.append,
                roles=Roles(text_columns, key, numbers),
            )
            types = {
                name: data_type.sql("duckdb")
                for name, data_type in engine.get_columns(source).items()
            }
            return LoadedTable(types, engine.fetch_rows(build.select_all(source)), notes)

    return read_table
