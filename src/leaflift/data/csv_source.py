"""A file's data rows as UTF-8 CSV for DuckDB: the file itself, or a normalized temporary copy."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from leaflift.data import layout, text_files, workbooks
from leaflift.data.layout import Layout
from leaflift.data.options import ReadOptions
from leaflift.data.text_files import BLOCK_SIZE, open_text, parse_records, read_head
from leaflift.errors import DataError
from leaflift.names import format_list

_TAIL_ROW_COUNT = 12


@dataclass
class CsvSource:
    name: str  # of the original file, for messages
    path: Path
    delimiter: str
    layout: Layout
    skip_count: int = 0  # lines of `path` above the data
    is_sheet: bool = False

    def parse_line(self, line: str) -> list[str]:
        return next(parse_records([line], self.delimiter, self.name)).cells

    def read_sample(self) -> tuple[list[list[str]], bool]:
        """Return the first well-formed data rows, and whether any of their fields is quoted."""
        with open_text(self.path, "utf-8", "replace") as stream:
            lines = read_head(stream, self.name, self.skip_count)[self.skip_count :]
        records = parse_records(lines, self.delimiter, self.name)
        rows = [cells for _, cells in records if len(cells) == len(self.layout.names)]
        return rows, self.is_sheet or any('"' in line for line in lines)

    def find_footer(self) -> list[tuple[int, list[str]]]:
        """Return the byte offset and the cells of each trailing row that holds no data."""
        width = len(self.layout.names)
        with self.path.open("rb") as stream:
            offset = stream.seek(0, 2)
            start = stream.seek(max(0, offset - 4096 - 100 * width))
            lines = stream.read().splitlines(keepends=True)[self.skip_count if start == 0 else 1 :]
        tail: list[tuple[int, list[str]]] = []
        for line in reversed(lines):  # an odd number of quotes indicates a multiline record
            if line.count(b'"') % 2 or sum(bool(cells) for _, cells in tail) == _TAIL_ROW_COUNT:
                break
            offset -= len(line)
            tail.insert(0, (offset, self.parse_line(line.decode(errors="replace"))))
        return tail[len(tail) - layout.count_footer_rows([cells for _, cells in tail], width) :]

    def remove_subtotals(self) -> None:
        """Replace each subtotal row of a copy by an empty line, which preserves line numbers."""
        has_label = re.compile(layout.build_subtotal_pattern(self.delimiter)).match
        labels: list[str] = []
        filtered_path = self.path.with_suffix(".filtered")
        with (
            open_text(self.path, "utf-8") as stream,
            filtered_path.open("w", encoding="utf-8") as target,
        ):
            previous_line = stream.readline()
            target.write(previous_line)
            first_row = self.parse_line(previous_line)  # it sums nothing, so its label is a name
            for line in stream:
                if has_label(line) and line.count('"') % 2 == 0:
                    row = self.parse_line(line)
                    label = next(filter(None, row), "")
                    is_candidate = len(row) == len(self.layout.names) and label not in first_row
                    if is_candidate and layout.is_subtotal(row, self.parse_line(previous_line)):
                        labels.append(label)
                        target.write("\n")
                        continue
                target.write(line)
                previous_line = line if line.strip() else previous_line
        filtered_path.replace(self.path)
        if labels:
            self.layout.notes.append(
                f"{self.name}: skipped subtotal rows ({len(labels):,}), labelled "
                f"{format_list(dict.fromkeys(labels), 5)}."
            )

    def validate_rows(self) -> None:
        """Raise for the first malformed row of a copy. DuckDB's errors count records, not lines."""
        width, padding = len(self.layout.names), ["\n"] * (self.layout.first_data_line - 1)
        with open_text(self.path, "utf-8") as stream:
            for line, cells in parse_records(
                chain(padding, stream), self.delimiter, self.name, strict=True
            ):
                if cells and len(cells) != width:
                    raise DataError(
                        f"{self.name}, line {line} has {len(cells)} fields, and the header in line "
                        f"{self.layout.header.line} has {width}. Correct that line or, if the file "
                        "is misread, pass --delimiter or --header-row."
                    )

    def locate_cell(self, column: str, value: str) -> str | None:
        """Return the file name and line of the first cell of `column` that equals `value`."""
        if column not in self.layout.names:
            return None
        index, first_line = self.layout.names.index(column), self.layout.first_data_line
        with open_text(self.path, "utf-8") as stream:
            records = parse_records(
                islice(stream, self.skip_count, None), self.delimiter, self.name
            )
            for row_number, (line, cells) in enumerate(records, first_line):
                if cells[index : index + 1] == [value]:
                    position = (
                        f"row {row_number}" if self.is_sheet else f"line {first_line + line - 1}"
                    )
                    return f"{self.name}, {position}"
        return None


def open_in_place(path: Path, options: ReadOptions) -> CsvSource | None:
    """Return `path` as a source, or None if its format, head or footer requires a copy."""
    if workbooks.is_workbook(path) or text_files.is_compressed(path) or "encoding" in options:
        return None
    with open_text(path, "utf-8", "surrogateescape") as stream:
        lines = read_head(stream, path, options.get("header_row", 0))
        has_mixed_newlines = isinstance(stream.newlines, tuple)
    if has_mixed_newlines or re.search("[\udc80-\udcff]", "".join(lines)):  # or invalid UTF-8
        return None
    source = _parse_head(lines, str(path), path, options)
    source.skip_count = source.layout.first_data_line - 1
    # DuckDB skips records, not lines, so an unbalanced quote in a title would make it skip data.
    delimiter = re.escape(source.delimiter)
    field = f'(?:"(?:[^"]|"")*+"|[^"{delimiter}]*+)'
    record = f"{field}(?:{delimiter}{field})*+\n?"
    is_skippable = all(re.fullmatch(record, line) for line in lines[: source.skip_count])
    return source if is_skippable and not any(any(x) for _, x in source.find_footer()) else None


def copy_data_rows(path: Path, options: ReadOptions, copy_path: Path) -> CsvSource:
    """Write the rows of `path` between header and footer to `copy_path`, line for line."""
    source = (_copy_sheet if workbooks.is_workbook(path) else _copy_text)(path, options, copy_path)
    if footer := source.find_footer():
        texts = [" ".join(filter(None, cells))[:60] for _, cells in footer if any(cells)]
        source.layout.notes += [
            f"{source.name}: skipped the row {x!r} below the data." for x in texts
        ]
        with copy_path.open("r+b") as stream:
            stream.truncate(footer[0][0])
    return source


def _parse_head(lines: Sequence[str], name: str, path: Path, options: ReadOptions) -> CsvSource:
    delimiter = text_files.find_delimiter(lines, options.get("delimiter"), name)
    head = list(parse_records(lines, delimiter, name))
    return CsvSource(
        name, path, delimiter, layout.find_layout(head, options.get("header_row"), name)
    )


def _copy_text(path: Path, options: ReadOptions, copy_path: Path) -> CsvSource:
    with open_text(path, options.get("encoding")) as stream, copy_path.open("wb") as target:
        lines = read_head(stream, path, options.get("header_row", 0))
        source = _parse_head(lines, str(path), copy_path, options)
        notes = source.layout.notes
        notes += text_files.get_encoding_notes(stream, path, options.get("encoding"))
        # Concatenated files repeat the header.
        header = re.escape(lines[source.layout.header.line - 1].rstrip("\n"))
        repeated_header = f"|\ufeff?{header}" if len(source.layout.names) > 1 else ""
        empty_row = rf'(?:[ \t{re.escape(source.delimiter)}]|"")++'
        non_data_line = re.compile(rf"\n(?:{empty_row}{repeated_header})(?=\n|\Z)")
        blocks = iter(lambda: stream.read(BLOCK_SIZE) + stream.readline(BLOCK_SIZE), "")
        skipped_count = 0
        for block in chain(["".join(lines[source.layout.first_data_line - 1 :])], blocks):
            text, count = non_data_line.subn("\n", "\n" + text_files.normalize_unicode(block))
            target.write(text[1:].encode())
            skipped_count += count
    if skipped_count:
        notes.append(
            f"{path}: skipped rows that are empty or repeat the header ({skipped_count:,})."
        )
    return source


def _copy_sheet(path: Path, options: ReadOptions, copy_path: Path) -> CsvSource:
    with workbooks.open_workbook(path) as book, copy_path.open("w", encoding="utf-8") as target:
        requested, header_line = options.get("sheet"), options.get("header_row")
        sheet = workbooks.select_sheet(book, None if requested is None else str(requested), path)
        name = f"{path}, sheet {sheet.name!r}" if len(book.sheet_names) > 1 else str(path)
        records = workbooks.iterate_records(sheet)
        head = list(islice(records, text_files.HEAD_LINE_COUNT + max(header_line or 0, 0)))
        sheet_layout = layout.find_layout(head, header_line, name)
        if requested is None and len(book.sheet_names) > 1:
            note = f"{path}: read the sheet {sheet.name!r}. --sheet picks another."
            sheet_layout.notes.insert(0, note)
        rows = (x.cells for x in chain(head, records) if x.line >= sheet_layout.first_data_line)
        csv.writer(target, lineterminator="\n").writerows(row if any(row) else [] for row in rows)
        records = workbooks.iterate_records(sheet)
        workbooks.require_calculated_formulas(path, sheet.name, records, sheet_layout.header.line)
    return CsvSource(name, copy_path, ",", sheet_layout, is_sheet=True)
