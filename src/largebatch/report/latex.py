"""Any text as LaTeX that compiles with no package."""

import unicodedata

_COMMANDS = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\N{SUPERSCRIPT TWO}": "$^2$",
    "\N{DAGGER}": r"$\dagger$",
    "\N{MINUS SIGN}": "$-$",
    "\N{MICRO SIGN}": r"$\mu$",
}
_SIGNS = dict(zip("±≤≥≈≠·→∞√", ["pm", "leq", "geq", "approx", "neq", "cdot", "to", "infty", "surd"], strict=True))
_GREEK = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi - pi rho varsigma sigma tau"
_SIGNS |= {
    chr(code): name for code, name in enumerate(f"{_GREEK} upsilon phi chi psi omega".split(), 0x3B1) if name != "-"
}
_SIGNS |= {capital: _SIGNS[capital.lower()].capitalize() for capital in "ΓΔΘΛΞΠΣΦΨΩ"}
_COMMANDS |= {character: f"$\\{name}$" for character, name in _SIGNS.items()}
# What LaTeX's default font has beyond ASCII: these signs, and these letters in either case.
_KNOWN = "ßæÆøØłŁœŒ“”…°\u2013\u2014\u2018\u2019\u00d7"
_ACCENTED = "àáâãäåçèéêëìíîïñòóôõöùúûüýÿćčďěńňőřśšťůűźżž"


def latex_text(text: str) -> str:
    """A character that the font lacks is shown by its number."""
    return "".join(
        _COMMANDS.get(each)
        or (
            each
            if " " <= each <= "~" or each in _KNOWN or each.lower() in _ACCENTED
            else f"{{[}}U+{ord(each):04X}{{]}}"
        )
        for each in unicodedata.normalize("NFC", text)
    )
