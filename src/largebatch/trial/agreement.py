"""Whether a fast path computes what the stock path does.

In 16 bits, two correct kernels give gradients that differ by tens of percent in a deep network, since rounding flips
some ReLUs. So no fixed tolerance serves. Both paths are measured against a pass in a wider number type, and the fast
one may be at most about twice as far from it as the stock one is.
"""

from collections.abc import Mapping

from torch import Tensor

ERROR_RATIO = 2.0  # of the fast path's error to the stock path's; correct kernels reach 1.6 in single layers
ERROR_MARGIN = 0.02  # beyond that, of the exact value's norm: the stock path's error may be near zero by chance

Values = Mapping[str, Tensor]


def disagreement(fast: Values, stock: Values, exact: Values) -> str | None:
    """The first value that is too far off, in words."""
    for name, wanted in exact.items():
        if name not in fast:
            return f"{name} is missing"
        size = _norm(wanted)
        error, stock_error = _norm(fast[name] - wanted), _norm(stock[name] - wanted)
        if not error <= ERROR_RATIO * stock_error + ERROR_MARGIN * size:  # also if it is not a number
            size = size or 1.0
            return f"{name} is off by {error / size:.1%}, and on the stock path by {stock_error / size:.1%}"
    return None


def _norm(values: Tensor) -> float:
    return float(values.double().norm())
