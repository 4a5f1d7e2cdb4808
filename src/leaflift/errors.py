"""Exception classes. Each message is self-contained, because the CLI prints nothing else."""

import re

_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*:)\S*(?=@)|(?<=[?&])(password=)[^&\s]*")


class LeafliftError(Exception):
    """The base class. Passwords in URLs are redacted from `message`."""

    def __init__(self, message: str) -> None:
        super().__init__(_PASSWORD.sub(r"\1\2***", message))


class DataError(LeafliftError):
    """A file, table, column or value can't be used."""


class ModelError(LeafliftError):
    """A model is malformed, unsupported or incompatible with the command."""


class OptionError(LeafliftError):
    """An option's value is invalid, or conflicts with another option."""


class UsageError(OptionError):
    """A required option is missing. The exit status is 2, not 1."""


class WorkspaceError(LeafliftError):
    """The workspace can't be opened or changed, or lacks a requested object."""


class EngineError(LeafliftError):
    """The database failed to execute a statement."""
