"""Type inference from a sample of each column's cells.

An inferred type carries patterns that every other cell must match. The loader adds mismatches to
the sample and infers again, until the type holds for all rows. Patterns are as narrow as the sample
allows: the regex engine slows tenfold once a line's pattern outgrows its cache.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from sqlglot import exp

from leaflift.compiler import build
from leaflift.compiler.fragments import bind_sql
from leaflift.data import conventions
from leaflift.data.conventions import INTEGER, ISO_FORMAT, build_date_pattern, is_match, match_all
from leaflift.data.options import ReadOptions, Roles

_BOOLEAN = "(?i:true|false)"
_INTEGER_ID = rf"{INTEGER}(?:[.,]00?)?"  # pandas writes 236 as 236.0 in a column with a blank
_DIGIT_GROUP = "[ \u00a0\u202f.,'’]\\d{3}"
_ID_NAME = r"(?i:(?:.*[^a-z])?id)|.*[a-z]I[Dd]"
_CODE_NAME = (
    r"(?i:id[^a-z].*|(?:.*[^a-z])?(?:key|code|no|nr|ref|number|account|mobile|msisdn)\.?"
    r"|.*(?:phone|nummer))|.*[a-z](?:Key|Code|No|Nr|Number)"
)
_DATE_PREFIX = r"(?:\d{1,4}[-/. ]\w+[-/. ]\d|\d\d?[A-Za-z]{3}\d{4}|[A-Za-z]{3,9} \d\d?,? \d{4}).*"
_ZONED_TIMESTAMP = (
    conventions.translate_format(ISO_FORMAT) + conventions.ISO_TIME + conventions.TIME_ZONE
)
_DAY_FIRST_FORMATS = ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y")
_DATE_FORMATS = (
    *("%Y/%m/%d", "%Y.%m.%d", *_DAY_FIRST_FORMATS, "%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"),
    *("%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%d%b%Y", "%d %B %Y"),
    *("%b %d, %Y", "%b %d %Y", "%B %d, %Y"),
)
_PIVOT_YEAR = 2045  # DuckDB reads 01/02/55 as 2055, and a birth date in 1955 is likelier


@dataclass(frozen=True)
class ColumnType:
    """How to validate and convert a column. Blank cells are NULL, and need not match `patterns`."""

    patterns: tuple[str, ...] = ()  # none for text; two while the format is ambiguous
    convert: Callable[[exp.Expr], exp.Expr] = field(default=lambda cell: cell)
    has_commas: bool = False
    is_blank: bool = False
    is_date: bool = False  # if so, `convert` maps a nonexistent date to infinity
    ambiguity_error: str | None = None  # raised unless a later cell resolves the ambiguity
    warning: str | None = None
    non_numeric_cell: str | None = None  # makes text of a column of mostly numbers or dates


class ValueSample:
    """The distinct non-empty cells seen so far in each column."""

    def __init__(self, options: ReadOptions, delimiter: str, roles: Roles) -> None:
        self._options, self._delimiter, self._roles = options, delimiter, roles
        self._cells: dict[str, dict[str, None]] = {}
        self.non_date_columns: set[str] = set()  # they hold a date such as 30 February

    def add_cells(self, name: str, cells: Iterable[str]) -> None:
        self._cells.setdefault(name, {}).update(dict.fromkeys(filter(None, cells)))

    def add_rows(self, names: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        for index, name in enumerate(names):
            self.add_cells(name, [row[index] for row in rows])

    def infer_types(self) -> dict[str, ColumnType]:
        """Return each column's type. Unambiguous columns resolve the formats of ambiguous ones."""
        values, formats, separators = {}, {}, {}
        for index, (name, sampled) in enumerate(self._cells.items()):
            if name in self._roles.text_columns:
                continue
            cells = [cell for cell in sampled if not conventions.is_missing(cell)]
            if _is_formatted_id(name, cells, name == self._roles.key_column, index == 0):
                continue
            values[name] = cells
            may_be_date = cells and name not in self.non_date_columns
            if may_be_date and (
                found := _find_date_formats(cells, self._options.get("date_format"))
            ):
                formats[name] = found
            elif not match_all(INTEGER, cells):
                separators[name] = conventions.find_decimal_separators(cells)
        observed_formats = {found[0] for found in formats.values() if len(found) == 1}
        observed_separators = frozenset(
            found[0] for found in separators.values() if len(found) == 1
        )
        locale = conventions.NumberLocale(
            self._delimiter, observed_separators, self._options.get("decimal")
        )

        types = dict.fromkeys(self._cells, ColumnType())
        for name, cells in values.items():
            if not cells:
                inferred = ColumnType(("",), is_blank=True)
            elif name in formats:
                preferred = [x for x in formats[name] if x in observed_formats]
                inferred = _build_date_type(cells, preferred or formats[name])
            elif name not in separators:
                is_short = match_all(conventions.SHORT_INTEGER, cells)
                inferred = _build_cast_type(
                    conventions.SHORT_INTEGER if is_short else INTEGER, "bigint"
                )
            elif separators[name]:
                inferred = _infer_number_type(cells, separators[name], locale)
            elif match_all(_BOOLEAN, cells):
                inferred = _build_cast_type(_BOOLEAN, "boolean")
            else:
                inferred = _build_text_type(cells, name in self._roles.numeric_columns)
            types[name] = _allow_missing_markers(inferred, sorted(self._cells[name].keys() - cells))
        return types


def _is_formatted_id(name: str, cells: Sequence[str], is_key: bool, is_first: bool) -> bool:
    """Return whether `cells` are ids, such as 1.10 or 612 345 678, that conversion would alter."""
    if match_all(_INTEGER_ID, cells):
        return False
    if is_key or is_match(_ID_NAME, name):
        return True
    if is_match(_CODE_NAME, name):
        return match_all(rf"\d+(?:{_DIGIT_GROUP})*", cells)
    return is_first and match_all(rf"\d{{1,3}}(?:(?!,){_DIGIT_GROUP}){{2,}}", cells)


def _allow_missing_markers(base: ColumnType, markers: Sequence[str]) -> ColumnType:
    """Return `base` with `markers` as NULL. In a column of markers alone, they may be labels."""
    if not (base.patterns and markers):
        return base
    nulls = [marker for marker in markers if not base.is_blank or marker.isspace()]
    return replace(
        base,
        is_blank=base.is_blank and nulls == markers,
        patterns=tuple(f"(?:{x}|{'|'.join(map(re.escape, markers))})" for x in base.patterns),
        convert=lambda cell: base.convert(build.case([(build.is_in(cell, nulls), None)], cell)),
    )


def _build_try_cast(cell: exp.Expr, type_name: str) -> exp.Expr:
    return exp.TryCast(**build.cast(cell, type_name).args)


def _build_cast_type(pattern: str, type_name: str) -> ColumnType:
    return ColumnType((pattern,), lambda cell: _build_try_cast(cell, type_name))


def _build_text_type(cells: Sequence[str], expects_numbers: bool) -> ColumnType:
    """Return the text type, with a diagnostic if `cells` are mostly numbers or dates."""
    if words := [cell for cell in cells if not conventions.is_number_or_date_like(cell)]:
        is_unexpected = expects_numbers or 2 * len(words) < len(cells)
        return ColumnType(non_numeric_cell=words[0] if is_unexpected else None)
    if any(conventions.has_separator(cell) or is_match(_DATE_PREFIX, cell) for cell in cells):
        return ColumnType(warning="is read as text: no one format of number or date fits all of it")
    return ColumnType()


def _infer_number_type(
    cells: Sequence[str], separators: Sequence[str], locale: conventions.NumberLocale
) -> ColumnType:
    example = next(filter(conventions.has_separator, cells), "")
    if separator := separators[0] if len(separators) == 1 else locale.resolve_separator(example):
        return _build_number_type(cells, separator)
    first, second = (_build_number_type(cells, separator) for separator in separators)
    error = conventions.describe_ambiguous_number(example) if example else None
    return replace(first, patterns=first.patterns + second.patterns, ambiguity_error=error)


def _build_number_type(cells: Sequence[str], decimal_separator: str) -> ColumnType:
    float_pattern = conventions.build_float_pattern(decimal_separator)
    has_commas = decimal_separator == ","

    def convert_float(cell: exp.Expr) -> exp.Expr:
        text = bind_sql("replace($cell, ',', '.')", cell=cell) if has_commas else cell
        return _build_try_cast(text, "double")

    for pattern in (conventions.build_canonical_number_pattern(decimal_separator), float_pattern):
        if match_all(pattern, cells):
            return ColumnType((pattern,), convert_float, has_commas)

    pattern = conventions.build_formatted_number_pattern(decimal_separator, cells, is_integer=True)
    if not (is_integer := match_all(pattern, cells)):
        pattern = conventions.build_formatted_number_pattern(decimal_separator, cells)

    def convert_formatted(cell: exp.Expr) -> exp.Expr:
        fragment = """concat(
            case when regexp_matches($cell, '[-−(]') then '-' else '' end,
            replace(regexp_replace($cell, $non_digit, '', 'g'), ',', '.'),
            case when contains($cell, '%') then 'e-2' else '' end)"""
        text = bind_sql(fragment, cell=cell, non_digit=f"[^0-9{decimal_separator}]")
        if is_integer:
            return _build_try_cast(text, "bigint")
        is_float = bind_sql("regexp_full_match($cell, $pattern)", cell=cell, pattern=float_pattern)
        return build.case([(is_float, convert_float(cell))], _build_try_cast(text, "double"))

    has_percent = any("%" in cell for cell in cells)
    warning = "holds percentages, which are read as fractions" if has_percent else None
    return ColumnType((pattern,), convert_formatted, has_commas=True, warning=warning)


def _find_date_formats(cells: Sequence[str], requested_format: str | None) -> list[str]:
    """Return the formats that match all `cells`: two if the order of day and month is ambiguous."""
    is_requested = requested_format and match_all(build_date_pattern(requested_format), cells)
    if not is_requested and not match_all(_DATE_PREFIX, cells):
        return []
    if match_all(build_date_pattern(ISO_FORMAT), cells) or match_all(_ZONED_TIMESTAMP, cells):
        return [ISO_FORMAT]
    if requested_format and is_requested:
        return [requested_format]
    formats = [x for x in _DATE_FORMATS if match_all(build_date_pattern(x), cells)]
    return formats if formats and formats[0] in _DAY_FIRST_FORMATS else formats[:1]


def _build_date_type(cells: Sequence[str], formats: Sequence[str]) -> ColumnType:
    date_format, is_zoned = formats[0], match_all(_ZONED_TIMESTAMP, cells)
    is_date_only = match_all(build_date_pattern(date_format, allow_time=False), cells)
    has_time = conventions.has_time_directive(date_format) or not is_date_only

    def convert_cell(cell: exp.Expr) -> exp.Expr:
        parsed = (
            _parse_zoned_timestamp(cell) if is_zoned else _parse_date(cell, date_format, has_time)
        )
        fragment = "coalesce($parsed, case when $cell is not null then $sentinel end)"
        sentinel = build.cast("infinity", "timestamp" if has_time else "date")
        return bind_sql(fragment, parsed=parsed, cell=cell, sentinel=sentinel)

    patterns = tuple(
        _ZONED_TIMESTAMP if is_zoned else build_date_pattern(x, has_time) for x in formats
    )
    choices = " or ".join(f"--date-format {x}" for x in formats)
    message = f"{cells[0]!r} may have the day or the month first. Say which, with {choices}"
    error = message if len(formats) > 1 else None
    return ColumnType(
        patterns, convert_cell, "," in date_format, is_date=True, ambiguity_error=error
    )


def _parse_date(cell: exp.Expr, date_format: str, has_time: bool) -> exp.Expr:
    """Return `cell` parsed by `date_format` or as ISO 8601, or NULL for a nonexistent date."""
    type_name = "timestamp" if has_time else "date"
    if date_format == ISO_FORMAT:
        return _build_try_cast(cell, type_name)
    adds_time = has_time and not conventions.has_time_directive(date_format)
    formats = [date_format + x for x in ("", *(conventions.TIME_FORMATS if adds_time else ()))]
    parsed = bind_sql("try_strptime($cell, [$formats])", cell=cell, formats=formats)
    if "%y" in date_format:
        fragment = "$parsed - to_centuries(cast(year($parsed) >= $pivot as int))"
        parsed = bind_sql(fragment, parsed=parsed, pivot=_PIVOT_YEAR)
    # An unconditional cast would read 31/02/24 as a date in the year 31.
    fragment = r"coalesce($parsed, case when regexp_matches($cell, '^\d{4}-') then $iso end)"
    iso = _build_try_cast(cell, type_name)
    return bind_sql(fragment, parsed=build.cast(parsed, type_name), cell=cell, iso=iso)


def _parse_zoned_timestamp(cell: exp.Expr) -> exp.Expr:
    """Return `cell` in UTC. DuckDB's cast needs seconds, and no space before an offset."""
    fragment = r"""make_timestamp(epoch_us(coalesce(
        try_cast($cell as timestamptz),
        try_cast(regexp_replace(regexp_replace(
            regexp_replace($cell, '([ T]\d+:\d\d)([^:])', '\1:00\2'),
            $zone, '\1'), 'UTC|GMT', 'Z') as timestamptz))))"""
    return bind_sql(fragment, cell=cell, zone=f"{conventions.TIME_ZONE}$")
