"""What a full test run adds: optional programs, slow tests and more generated examples."""

import os

import pytest

IS_FULL_RUN = bool(os.environ.get("LEAFLIFT_TEST_ALL"))
_EXAMPLE_DIVISOR, _MIN_EXAMPLES = 10, 3


def require_dependency(dependency, name):
    """Return `dependency`. If it is falsy, skip the test, or fail it in a full run."""
    if not dependency and IS_FULL_RUN:
        pytest.fail(f"{name} is not installed, and LEAFLIFT_TEST_ALL allows no skip")
    if not dependency:
        pytest.skip(f"{name} is not installed")
    return dependency


def scale_examples(full_count):
    """Return `full_count` in a full run, and otherwise a tenth of it, but at least 3."""
    if IS_FULL_RUN:
        return full_count
    return min(full_count, max(full_count // _EXAMPLE_DIVISOR, _MIN_EXAMPLES))
