"""Errors that the user can act on."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable

SHORT_NAME = 4  # letters
FEW_CHOICES, MANY_CHOICES = 10, 40  # to list beside a hint, and in its place


class UserError(Exception):
    """Shown as a plain message, without a traceback."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def _could_be_a_slip(word: str, choice: str) -> bool:
    """Other letters around or in a short name, or other digits, usually name another thing: adamw is no slip for
    adam, nor larc for lars, nor resnet-34 for resnet-44."""
    typed, meant = (re.sub(r"[\W_]", "", text.lower()) for text in (word, choice))
    further, lacking = Counter(typed) - Counter(meant), Counter(meant) - Counter(typed)
    if any(map(str.isdigit, further)) and any(map(str.isdigit, meant)):
        return False
    if len(meant) <= SHORT_NAME:
        return set(typed) <= set(meant) | {"s"} and lacking.total() <= 1 and typed[:1] == meant[:1]
    return further.total() + lacking.total() <= max(2, len(meant) // 3)


def unknown(kind: str, word: object, choices: Iterable[str]) -> str:
    """Say that `word` is no valid `kind`, and name the choice of which it may be a misspelling."""
    valid, text = list(choices), str(word)
    meant = nearest(text, [choice for choice in valid if kind == "field" or _could_be_a_slip(text, choice)])
    hint = f"; did you mean {meant!r}?" if meant else ""
    listed = 1 < len(valid) <= FEW_CHOICES or (not meant and 0 < len(valid) <= MANY_CHOICES)
    return f"unknown {kind} {word!r}{hint}" + (f" (choices: {', '.join(valid)})" if listed else "")
