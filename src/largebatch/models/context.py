"""What ghost BN and keyed dropout need to know about the forward pass that is under way."""

from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass
class PassContext:
    """Shared by all the layers of one model."""

    group: int
    keys: Tensor | None = None  # 32 random bits per image
    masks_drawn: int = 0
    momentum_changed: bool = False  # whether the model has set a BN layer's momentum since it was built
    statistics: list[tuple[int, Tensor]] = field(default_factory=list)  # layer; groups x (mean, variance) x C

    @property
    def groups(self) -> int:
        assert self.keys is not None
        return len(self.keys) // self.group

    def begin(self, keys: Tensor) -> None:
        self.keys, self.masks_drawn, self.statistics = keys, 0, []


def mix_in(module: nn.Module, mixin: type) -> None:
    """Give `module` the mixin's forward. It keeps its parameters, hooks and base class."""
    base = type(module)
    if (mixin, base) not in _CLASSES:
        _CLASSES[mixin, base] = type(f"{mixin.__name__}{base.__name__}", (mixin, base), {})
    module.__class__ = _CLASSES[mixin, base]


_CLASSES: dict[tuple[type, type], type] = {}
