"""One command in the terminal: open the workspace, show progress, and print the result."""

import inspect
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from decimal import Decimal
from pathlib import Path
from typing import Any
lazy import ctypes

import click
import duckdb
lazy from rich import box
lazy from rich.console import Console
lazy from rich.progress import Progress, TimeElapsedColumn
lazy from rich.table import Table
lazy from rich.text import Text

from leaflift.compiler import build
from leaflift.data.export import write_rows
from leaflift.engine.duckdb_engine import DuckDBEngine
from leaflift.workspace import connect

_CONNECTION_OPTIONS = ("db", "wait", "memory_limit")
_MAX_PRINTED_ROWS = 25
_NON_TERMINAL_WIDTH = 240
_PROGRESS_DELAY_SECONDS = 1.0  # shorter commands show no bar, and don't import rich.progress
_POLL_SECONDS = 0.1


def run_in_workspace(method: Callable[..., object], given: dict[str, Any], read_only: bool) -> None:
    """Call `method` with the workspace and the options `given`. Print the summary and result."""
    _configure_stdout()
    row_format = given.pop("format", None)
    settings = {name: given.pop(name) for name in _CONNECTION_OPTIONS if name in given}
    show_sql = (lambda text: _print_stderr(f"{text};\n")) if given.pop("show_sql", False) else None
    with connect(read_only=read_only, show_sql=show_sql, **settings) as ws:
        with _interrupt_on_sigint(ws.connection), _show_progress(ws.connection) as ws.on_step:
            ws.on_note = lambda message: _print_stderr(f"Note: {message}")
            ws.lazy_results = True
            uses_solver = "time_limit" in inspect.signature(method).parameters
            with _discard_native_stdout() if uses_solver else nullcontext():
                result = method(ws, **given)
        engine, context = DuckDBEngine(ws.connection, owns_connection=False), ws.last_context
        for line in context.reporter.summary_lines if context else ():
            click.echo(line, err=row_format is not None)
        if isinstance(result, str) or row_format:  # SQL and rows are data: an escape corrupts them
            _configure_stdout(encoding="utf-8")
        if isinstance(result, str):
            click.echo(result)
        elif isinstance(result, duckdb.DuckDBPyRelation) and row_format:
            write_rows(engine, result.sql_query(), row_format, sys.stdout)
        elif isinstance(result, duckdb.DuckDBPyRelation) and "out" not in given:
            if context and (preview := context.reporter.preview) is not None:
                result = engine.create_relation(build.select_all(preview))
            _print_table(engine, result)


def _configure_stdout(encoding: str | None = None) -> None:
    """Print a character that the encoding lacks as an escape, such as \\u2192."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def _print_stderr(text: str) -> None:
    print(text, file=sys.stderr)  # resolved on each call: the progress bar replaces the stream


@contextmanager
def _discard_native_stdout() -> Iterator[None]:
    """HiGHS has a `printf` that no option disables, and it would corrupt --format's rows."""
    original = os.dup(1)
    with Path(os.devnull).open("wb") as null_device:
        os.dup2(null_device.fileno(), 1)
        try:
            yield
        finally:
            ctypes.CDLL("ucrtbase" if os.name == "nt" else None).fflush(None)
            os.dup2(original, 1)
            os.close(original)


@contextmanager
def _interrupt_on_sigint(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """Cancel the query on Ctrl-C. By default, DuckDB waits for each thread's current task."""

    def handle_signal(*_: object) -> None:
        connection.interrupt()
        raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            previous_handler = signal.signal(signal.SIGINT, handle_signal)
            stack.callback(signal.signal, signal.SIGINT, previous_handler)
        yield


@contextmanager
def _show_progress(connection: duckdb.DuckDBPyConnection) -> Iterator[Callable[[str], None]]:
    """Show a progress bar if stderr is a terminal. Yield the function that sets its label."""
    labels, done = ["Working"], threading.Event()
    if not sys.stderr.isatty():
        yield labels.append
        return

    def poll_progress() -> None:
        if done.wait(_PROGRESS_DELAY_SECONDS):
            return
        columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(labels[-1], total=100)
            while not done.wait(_POLL_SECONDS):
                percent = min(max(connection.query_progress(), 0), 99)
                bar.update(task, description=labels[-1], completed=percent)

    # DuckDB tracks a query's progress only while its own bar is enabled.
    connection.execute("set enable_progress_bar_print = false; set enable_progress_bar = true")
    thread = threading.Thread(target=poll_progress, daemon=True)
    thread.start()
    try:
        yield labels.append
    finally:
        done.set()
        thread.join()


def _print_table(engine: DuckDBEngine, relation: duckdb.DuckDBPyRelation) -> None:
    with engine.trace_statement("-- the first rows, to print"):
        rows = relation.limit(_MAX_PRINTED_ROWS + 1).fetchall()
    if not rows:
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    columns = list(zip(*rows[:_MAX_PRINTED_ROWS], strict=True))
    for name, values in zip(relation.columns, columns, strict=True):
        is_number = any(isinstance(value, int | float | Decimal) for value in values)
        table.add_column(Text(name), justify="right" if is_number else "left", overflow="fold")
    for cells in zip(*map(_format_column, columns), strict=True):
        table.add_row(*map(Text, cells))
    console = Console(width=None if sys.stdout.isatty() else _NON_TERMINAL_WIDTH, highlight=False)
    console.print(table)
    if len(rows) > _MAX_PRINTED_ROWS:
        console.print(
            f"These are the first {_MAX_PRINTED_ROWS} rows. --out or --format gives them all."
        )


def _format_column(values: Sequence[Any]) -> list[str]:
    """Format `values` with one number of decimals for all floats, so that they align."""
    floats = [value for value in values if isinstance(value, float)]
    largest = max(map(abs, floats), default=0)
    decimals = 0 if all(x.is_integer() for x in floats) else 2 if largest >= 10 else 4
    return [_format_cell(value, decimals) for value in values]


def _format_cell(value: object, decimals: int) -> str:
    if isinstance(value, float):
        return f"{value:,.{decimals}f}" if abs(value) < 1e15 else f"{value:.4g}"
    # The terminal would interpret a label's control characters.
    return "" if value is None else "".join(c if c.isprintable() else " " for c in str(value))
