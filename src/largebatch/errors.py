"""Errors that the user can act on."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Shown as a plain message, without a traceback."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.0) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def unknown(kind: str, word: object, choices: Iterable[str]) -> str:
    """Say that `word` is no valid `kind`, and name the nearest one."""
    valid = list(choices)
    listing = f" (choices: {', '.join(valid)})" if 1 < len(valid) <= 10 else ""
    return f"unknown {kind} {word!r}; did you mean {nearest(str(word), valid)!r}?{listing}"
