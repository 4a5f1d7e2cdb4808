"""Ownership marks in table comments: Leaflift replaces only the tables that it created.

Unlike an entry in a registry table, a mark disappears when a user replaces the table.
"""

import re
from typing import Literal

from leaflift.engine.base import Engine, TableInfo
from leaflift.errors import WorkspaceError

Kind = Literal["result", "load", "record"]  # a record is never replaced


def add_mark(comment: str, kind: Kind, run_id: str, suffix: str | None = None) -> str:
    """Append a mark to `comment`. `suffix` disambiguates equal names from different prefixes."""
    return f"{comment} [leaflift:{kind} run={run_id}{f' suffix={suffix}' if suffix else ''}]"


def parse_suffix(comment: str) -> str | None:
    match = re.search(r" suffix=(\w+)]$", comment)
    return match[1] if match else None


def is_marked(comment: str, kind: Kind) -> bool:
    return f"[leaflift:{kind} run=" in comment


def require_replaceable(engine: Engine, name: str, kind: Kind, remedy: str) -> TableInfo | None:
    """Return the existing table `name`, if any. Raise if Leaflift didn't create it as `kind`."""
    if (info := engine.find_destination(name)) and not is_marked(info.comment, kind):
        raise WorkspaceError(
            f"There is already a {'view' if info.is_view else 'table'} {name!r}, and it is not "
            f"Leaflift's to replace. {remedy}"
        )
    return info
