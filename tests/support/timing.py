"""Timing, peak memory measurement and result tables for the benchmarks."""

import os
import shlex
import subprocess
import sys
import time
from itertools import chain
from pathlib import Path


def measure_min_seconds(function, repeat_count=3):
    """Return the minimum wall-clock seconds of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


# A child inherits its parent's peak RSS, so a small intermediate process spawns the command.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)
"""


def build_child_environment():
    """Return `os.environ` with this process's import path, for a child in another directory."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(x).resolve()) for x in sys.path)}


def measure_command(command_line, directory=None, module="leaflift"):
    """Return the seconds and peak RSS in MB of `python -m module command_line` in `directory`."""
    command = [sys.executable, "-m", module, *shlex.split(command_line)]
    arguments = [sys.executable, "-c", _MEASUREMENT_SCRIPT, *command]
    environment = build_child_environment()
    process = subprocess.run(
        arguments, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    seconds, megabytes = process.stdout.split()
    return float(seconds), int(megabytes)


def print_table(header, rows):
    """Print `header` and `rows` as a Markdown table, flushing after each row."""
    for cells in chain([header, ["---"] * len(header)], rows):
        texts = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("| " + " | ".join(texts) + " |", flush=True)
