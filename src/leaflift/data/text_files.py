"""Decompressing and decoding delimited text, and parsing it into records."""

import codecs
import csv
import gzip
import io
import re
import string
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple, TextIO, cast
lazy import zipfile

lazy from charset_normalizer import from_bytes

from leaflift.data.conventions import PADDING
from leaflift.errors import DataError, OptionError
from leaflift.names import format_list

BLOCK_SIZE = 1 << 20
HEAD_LINE_COUNT = 100
DELIMITERS = "\t;|,"  # in tie-breaking order: the least likely to occur in a value first
_MAX_LINE_BYTES = 2_000_000  # DuckDB's own limit
# Other encodings can't be distinguished reliably. Only with "ascii" among the candidates does
# charset-normalizer accept plausible UTF-8 without ranking it against Windows-1252.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
_ZIP_METADATA = r"/$|(?:^|/)(?:__MACOSX/|\.[^./])"  # directories and hidden files
_BINARY_SUFFIX = r"(?i)\.(?:gz|zip|parquet|pq|xls[xmb]?|ods)$"


class Record(NamedTuple):
    line: int  # the 1-based number of its first line
    cells: list[str]  # stripped


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zip")


def _open_bytes(path: Path) -> IO[bytes]:
    """Open `path` decompressed. A zip archive must hold one file, or one CSV or TSV file."""
    if path.suffix.lower() != ".zip":
        return cast(IO[bytes], gzip.open(path)) if is_compressed(path) else path.open("rb")
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not re.search(_ZIP_METADATA, name)]
        tables = [name for name in names if name.lower().endswith((".csv", ".tsv"))] or names
        if len(tables) != 1 or re.search(_BINARY_SUFFIX, tables[0]):
            raise DataError(
                f"{path} must hold exactly one delimited text file, and holds "
                f"{format_list(names) or 'no file'}. Extract it and name the files to read."
            )
        try:
            return archive.open(tables[0])
        except RuntimeError as error:  # encrypted, or compressed by an unsupported method
            raise DataError(f"Can't read {path}: {error}. Extract it first.") from error


def _detect_encoding(path: Path) -> str:
    with _open_bytes(path) as stream:
        match = from_bytes(stream.read(), cp_isolation=_ENCODINGS).best()
    if match is None:
        raise DataError(
            f"{path} doesn't look like UTF-8, UTF-16 or Windows-1252 text. Name its encoding with "
            "--encoding, such as cp1252 (Western), cp1250 (Central European) or cp1251 (Cyrillic)."
        )
    return match.encoding


def get_encoding_notes(stream: TextIO, path: Path, requested_encoding: str | None) -> list[str]:
    """Return a note if Windows-1252 was detected: almost any bytes are valid in that encoding."""
    is_detected = stream.encoding == "cp1252" and not requested_encoding
    return [f"{path} is read as Windows-1252. --encoding overrides that."] if is_detected else []


def _get_codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)  # unlike `codecs.lookup`, this rejects non-text codecs such as hex
    except (LookupError, ValueError) as error:
        raise OptionError(f"--encoding {encoding!r} is unknown. Try utf-8 or cp1252.") from error
    return codecs.lookup(encoding).name


@contextmanager
def open_text(path: Path, encoding: str | None, errors: str = "strict") -> Iterator[TextIO]:
    """Open `path` with universal newlines, detecting the encoding if `encoding` is None."""
    codec = encoding and _get_codec_name(encoding)
    try:
        codec = codec or _get_codec_name(_detect_encoding(path))
        with _open_bytes(path) as raw:
            yield io.TextIOWrapper(raw, "utf-8-sig" if codec == "utf-8" else codec, errors)
    except UnicodeError as error:
        message = f"{path} is not text in the encoding {codec}. Name its encoding with --encoding."
        raise DataError(message) from error
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"Can't read {path}: {reason}.") from error


def normalize_unicode(text: str) -> str:
    """Return `text` in NFC, without the NUL padding of fixed-width exports."""
    return unicodedata.normalize("NFC", text.replace("\0", ""))


def read_head(stream: TextIO, name: object, extra_line_count: int = 0) -> list[str]:
    """Return the first lines of the file `name`, normalized, for header and type inference."""
    lines: list[str] = []
    size, max_lines = 0, HEAD_LINE_COUNT + extra_line_count
    while (
        len(lines) < max_lines and size < BLOCK_SIZE and (line := stream.readline(_MAX_LINE_BYTES))
    ):
        if len(line) == _MAX_LINE_BYTES:
            location = f"{name}, line {len(lines) + 1}"
            raise DataError(f"{location} is too long: the limit is {_MAX_LINE_BYTES:,} bytes.")
        lines.append(line)
        size += len(line)
    if lines and lines[0].startswith(("PK\x03\x04", "PAR1\x15")):
        kind = "a workbook or a zip archive" if lines[0].startswith("PK") else "a Parquet file"
        raise DataError(f"{name} is {kind}, not text. Give its name the right ending.")
    return list(map(normalize_unicode, lines))


@contextmanager
def allow_long_fields() -> Iterator[None]:
    """Raise the `csv` module's process-wide field size limit, and restore it on exit."""
    previous_limit = csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE_BYTES))
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def parse_records(
    lines: Iterable[str], delimiter: str, name: str, strict: bool = False
) -> Iterator[Record]:
    """Yield the records of the file `name`. Unless `strict`, `lines` may end within quotes."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield Record(line, [cell.strip(PADDING) for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line} has a quote that isn't closed, or text after a closing quote. "
            'Within quotes, a quote is written twice: "".'
        ) from error


def find_delimiter(lines: Sequence[str], requested: str | None, name: str) -> str:
    """Return `requested`, or else the delimiter that splits the most `lines` most evenly."""
    if requested is not None:
        delimiter = "\t" if requested.lower() in ("tab", r"\t") else requested
        if delimiter not in set(string.punctuation + " \t") - {'"'}:
            message = f"--delimiter is one punctuation mark, or the word tab, not {requested!r}."
            raise OptionError(message)
        return delimiter
    text = "".join(lines)
    candidates = [delimiter for delimiter in DELIMITERS if delimiter in text]
    if candidates in ([], [","]):
        return ","

    def score_delimiter(delimiter: str) -> int:
        rows = islice(parse_records(lines, delimiter, name), HEAD_LINE_COUNT // 2)
        widths = Counter(len(row.cells) for row in rows if row.cells)
        counts = [count for width, count in widths.items() if width > 1]
        return sum(counts) + max(counts) if counts and 3 * sum(counts) > widths.total() else 0

    best = max(candidates, key=score_delimiter)
    return best if score_delimiter(best) else ","
