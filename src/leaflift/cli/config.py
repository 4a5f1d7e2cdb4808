"""`leaflift.toml`: option defaults, at the top level for all commands or in a command's table."""

import tomllib
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import cast

import click

from leaflift.cli.options import WorkspaceOption
from leaflift.names import suggest_name

_DEFAULT_PATH = Path("leaflift.toml")


def build_config_option(ignored_keys: Collection[str]) -> click.Option:
    """Return --config, for a command to which the top-level `ignored_keys` don't apply."""
    return WorkspaceOption(
        "--config",
        "FILE",
        "Defaults for any option. Default: leaflift.toml, if there is one.",
        type=click.Path(path_type=Path),
        is_eager=True,
        expose_value=False,
        callback=lambda context, _, path: _load_defaults(context, path, ignored_keys),
    )


def _load_defaults(context: click.Context, path: Path | None, ignored: Collection[str]) -> None:
    if path is None and not _DEFAULT_PATH.is_file():
        return
    path = path or _DEFAULT_PATH
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.UsageError(f"Can't read {path}: {error}") from None
    sections = {key: value for key, value in config.items() if isinstance(value, dict)}
    shared = {key: value for key, value in config.items() if key not in sections}
    commands = {
        name: {_normalize_key(key): x for x in command.params for key in x.opts}
        for name, command in cast(click.Group, context.find_root().command).commands.items()
    }
    _validate_keys(path, "command", sections, commands)
    _validate_keys(path, "option", shared, {key for keys in commands.values() for key in keys})
    for name, section in sections.items():
        _validate_keys(path, f"option of {name}", section, commands[name])
    name = str(context.command.name)
    defaults = {key: x for key, x in shared.items() if key not in ignored} | sections.get(name, {})
    context.default_map = {
        str(option.name): [value] if option.multiple and not isinstance(value, list) else value
        for key, value in defaults.items()
        if (option := commands[name].get(_normalize_key(key)))
    }


def _normalize_key(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def _validate_keys(path: Path, kind: str, keys: Iterable[str], valid: Collection[str]) -> None:
    for key in keys:
        if _normalize_key(key) not in valid:
            raise click.UsageError(f"{path}: {key!r} is no {kind}. {suggest_name(key, valid)}")
