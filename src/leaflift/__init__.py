"""Which customers to contact, what to change for each, and what that should earn, in SQL."""

from leaflift.errors import LeafliftError

# Lazy, so that `leaflift --help` pays for neither DuckDB nor sqlglot.
lazy from leaflift.importers import from_estimator
lazy from leaflift.models.model import Model
lazy from leaflift.workspace import Workspace, connect

__all__ = ["LeafliftError", "Model", "Workspace", "connect", "from_estimator"]
