"""Locates the SQL files and report templates."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def get_resource_directory(name: str) -> Path:
    """Return the directory `name` in the installed package or, if editable, in the checkout."""
    installed = _PACKAGE / "bundled" / name
    return installed if installed.is_dir() else _PACKAGE.parents[1] / name
