"""The `leaflift` program."""

import atexit
import gc
from typing import Any

import click

from leaflift.cli.commands import COMMANDS
from leaflift.errors import LeafliftError, UsageError


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        # Imports and syntax trees allocate many objects and little garbage, so collect rarely.
        gc.set_threshold(200_000)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except LeafliftError as error:
            error_type = click.UsageError if isinstance(error, UsageError) else click.ClickException
            raise error_type(str(error)) from error


@click.group(
    "leaflift",
    cls=_Group,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="leaflift")
def main() -> None:
    """Which customers to contact, what to change for each, and what that should earn.

    \b
    Start with:
      leaflift demo
    """
