"""Size limits, set well above real use, and validators for option values."""

import math
from typing import Any, Literal, get_args

from leaflift.errors import LeafliftError, OptionError

Goal = Literal["raise", "lower"]
EffectSource = Literal["adjusted", "model"]

MAX_COLUMNS = 5_000
MAX_LABELS = 10_000  # of one category attribute
MAX_OFFERS = 200
MAX_TREES = 10_000
MAX_NODES = 1_000_000  # of all trees together
MAX_TREE_DEPTH = 250
MAX_MODEL_BYTES = 100_000_000
MAX_EXPRESSION_CHARACTERS = 10_000
MAX_EXPRESSION_DEPTH = 100


def require_within(count: int, limit: int, description: str, error: type[LeafliftError]) -> None:
    if count > limit:
        raise error(f"Too many {description}: {count:,}, and the limit is {limit:,}.")


def require_number(
    value: object,
    option: str,
    minimum: float = 0,
    maximum: float = math.inf,
    *,
    whole: bool = False,
) -> None:
    """Raise OptionError unless `value` is None, or a finite number from `minimum` to `maximum`."""
    if value is None:
        return
    try:
        number = float(value) if hasattr(value, "__float__") else math.nan
    except OverflowError:
        raise OptionError(f"{option} is out of range: its magnitude exceeds 1e308.") from None
    if not (minimum <= number <= maximum and math.isfinite(number)) or (whole and number % 1):
        if maximum < math.inf:
            span = f"from {minimum:g} to {maximum:g}"
        else:
            span = f"of at least {minimum:g}" if minimum > -math.inf else "that is finite"
        kind = "a whole number" if whole else "a number"
        raise OptionError(f"{option} must be {kind} {span}, not {value!r}.")


def require_choice(value: object, option: str, choices: Any) -> None:
    """Raise OptionError unless `value` is a member of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise OptionError(f"{option} must be {' or '.join(get_args(choices))}, not {value!r}.")
