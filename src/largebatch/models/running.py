"""BN running statistics, defined over the global sequence of groups whatever the placement.

With momentum m and G groups in a step, a step turns r into
  per-step  (Goyal):   (1 - m) r + m mean(s_g)
  per-group (Hoffer):  (1 - m)^G r + sum of m (1 - m)^(G - 1 - g) s_g, which is one update per group.
Both are linear. So each rank adds its own groups times the number of ranks, and the mean over the ranks is
the true value: they need to communicate only to evaluate or save.

Both can be written r + sum of w_g (s_g - r). A model that may skip a layer for some groups uses that form, over
the groups that ran it. It needs the true r, so the ranks are then averaged after every step.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from largebatch.spec import RunSpec


class RunningStatistics:
    def __init__(
        self, layers: list[tuple[_BatchNorm, float | None]], spec: RunSpec, ranks: int, may_skip: bool = False
    ) -> None:
        self.layers, self.ranks = layers, ranks
        self.groups, self.per_group = spec.groups, spec.bn_update == "per-group"
        self.may_skip = may_skip
        self._origins: dict[int, Tensor] = {}  # with `may_skip`, each layer's r as the step began

    def absorb(self, statistics: list[tuple[int, Tensor]], groups: Tensor, step: int, first_pass: bool) -> None:
        """Add one forward pass, which held the step's groups of these numbers."""
        calls = defaultdict(list)
        for layer, values in statistics:
            calls[layer].append(values)
        by_momentum = defaultdict(list)
        for layer in calls:
            by_momentum[self.layers[layer][1]].append(layer)
        if self.may_skip and first_pass:
            self._origins = {}
        for momentum, layers in by_momentum.items():
            # A layer that runs twice in a pass counts once, with the mean of its calls.
            merged = [each[0] if len(each := calls[layer]) == 1 else torch.stack(each).mean(0) for layer in layers]
            values = torch.cat([each.flatten(1) for each in merged], 1)
            kept, weights = self._weights(momentum, groups, step, values)
            buffers = self._buffers(layers)
            if self.may_skip:
                self._origins |= {
                    layer: torch.cat(self._buffers([layer])) for layer in layers if layer not in self._origins
                }
                values = values - torch.cat([self._origins[layer] for layer in layers])
            elif first_pass:
                torch._foreach_mul_(buffers, kept)
            update = (values * weights).sum(0).split([len(buffer) for buffer in buffers])
            torch._foreach_add_(buffers, update, alpha=self.ranks)

    def _weights(self, momentum: float | None, groups: Tensor, step: int, like: Tensor) -> tuple[float, Tensor | float]:
        """The factor on the old value, and on each group's statistics."""
        if momentum is None:  # torch's cumulative average
            return step / (step + 1), 1 / ((step + 1) * self.groups)
        if not self.per_group:
            return 1 - momentum, momentum / self.groups
        later = self.groups - 1 - groups.to(like.dtype)
        return (1 - momentum) ** self.groups, momentum * (1 - momentum) ** later[:, None]

    def _buffers(self, layers: list[int] | range) -> list[Tensor]:
        modules = [self.layers[layer][0] for layer in layers]
        return [buffer for each in modules for buffer in (each.running_mean, each.running_var) if buffer is not None]

    def shares(self, steps_done: int) -> list[Tensor]:
        """The buffers to average over the ranks. Also brings each layer's count of updates up to date."""
        for module, _ in self.layers:
            if module.training and (count := module.num_batches_tracked) is not None:
                count.fill_(steps_done * (self.groups if self.per_group else 1))
        return self._buffers(range(len(self.layers)))
