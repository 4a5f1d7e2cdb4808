"""Properties of the whole Python API: documented parameters, and unchanged process state."""

import inspect
import json
import re
import subprocess
import sys
from typing import get_args

import pytest

import leaflift
from leaflift.workspace import Workspace
from tests.support.timing import build_child_environment

PUBLIC_METHODS = {
    name: method
    for name, method in inspect.getmembers(Workspace, inspect.isfunction)
    if not name.startswith("_")
}


def list_parameters(function):
    """Yield the parameter names of `function`, with `**keywords` expanded to its TypedDict keys."""
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            (typed_dict,) = get_args(parameter.annotation)
            yield from typed_dict.__required_keys__ | typed_dict.__optional_keys__
        elif name != "self":
            yield name


def parse_entries(docstring):
    """Return the names that indented `name, name: description` lines of `docstring` define."""
    entries = re.findall(r"^ {4}(\w+(?:, \w+)*): \S", docstring, re.MULTILINE)
    return {name for entry in entries for name in entry.split(", ")}


def find_documented_parameters(function):
    """Return the entries of `function`'s docstring, and the names quoted in its summary."""
    docstring = inspect.getdoc(function) or ""
    summary = docstring.partition("\n\n")[0]
    documented = parse_entries(docstring) | set(re.findall(r"`(\w+)`", summary))
    # A `keywords:` entry refers to the parameters of the methods that it names.
    for entry in re.findall(r"^ {4}keywords: .*(?:\n {8}.*)*", docstring, re.MULTILINE):
        for name in PUBLIC_METHODS.keys() & set(re.findall(r"`(\w+)`", entry)):
            documented |= find_documented_parameters(PUBLIC_METHODS[name])
    return documented


@pytest.mark.parametrize("name", PUBLIC_METHODS)
def test_every_method_parameter_is_documented(name):
    method = PUBLIC_METHODS[name]
    documented = find_documented_parameters(method) | parse_entries(inspect.getdoc(Workspace))
    assert set(list_parameters(method)) - documented == set()


def test_every_connect_parameter_is_documented():
    assert set(list_parameters(leaflift.connect)) == parse_entries(inspect.getdoc(leaflift.connect))


@pytest.mark.slow
def test_import_and_run_leave_process_state_unchanged(tmp_path):
    """The probe runs in a subprocess, because this process has already imported leaflift."""
    environment = build_child_environment()
    command = [sys.executable, "-m", "tests.support.process_state"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    initial, after_import, after_run = json.loads(process.stdout)
    assert after_import == initial
    assert after_run == initial
