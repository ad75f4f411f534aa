"""BN running statistics, defined over the global sequence of groups whatever the placement.

With momentum m and G groups in a step, a step turns r into
  per-step  (Goyal):   (1 - m) r + m mean(s_g)
  per-group (Hoffer):  (1 - m)^G r + sum of m (1 - m)^(G - 1 - g) s_g, which is one update per group.
Both are linear. So each rank adds its own groups times the number of ranks, and the mean over the ranks is
the true value: they need to communicate only to evaluate or save.

This is for ghost BN layers, each called once in a pass. `buffers` serves every other model.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from largebatch.spec import RunSpec


class RunningStatistics:
    def __init__(self, layers: list[tuple[_BatchNorm, float]], spec: RunSpec, ranks: int) -> None:
        self.layers, self.ranks = layers, ranks
        self.groups, self.per_group = spec.groups, spec.bn_update == "per-group"
        # Pretrained layers come with a count of their updates.
        self._first_counts = [int(module.num_batches_tracked or 0) for module, _ in layers]
        self._updated: set[int] = set()  # the layers that are neither frozen nor unused

    def absorb(self, statistics: list[tuple[int, Tensor]], groups: Tensor, first_pass: bool) -> None:
        """Add one forward pass, which held the step's groups of these numbers."""
        by_momentum: dict[float, dict[int, Tensor]] = defaultdict(dict)
        for layer, values in statistics:
            by_momentum[self.layers[layer][1]][layer] = values
            self._updated.add(layer)
        for momentum, of_layers in by_momentum.items():
            values = torch.cat([each.flatten(1) for each in of_layers.values()], 1)
            kept, weights = self._weights(momentum, groups, values)
            buffers = self._buffers(of_layers)
            if first_pass:
                torch._foreach_mul_(buffers, kept)
            update = (values * weights).sum(0).split([len(buffer) for buffer in buffers])
            torch._foreach_add_(buffers, update, alpha=self.ranks)

    def _weights(self, momentum: float, groups: Tensor, like: Tensor) -> tuple[float, Tensor | float]:
        """The factor on the old value, and on each group's statistics."""
        if not self.per_group:
            return 1 - momentum, momentum / self.groups
        later = self.groups - 1 - groups.to(like.dtype)
        return (1 - momentum) ** self.groups, momentum * (1 - momentum) ** later[:, None]

    def _buffers(self, layers: Iterable[int]) -> list[Tensor]:
        modules = [self.layers[layer][0] for layer in layers]
        return [buffer for each in modules for buffer in (each.running_mean, each.running_var) if buffer is not None]

    def shares(self, steps_done: int) -> list[Tensor]:
        """The buffers to average over the ranks. Also brings each layer's count of updates up to date."""
        updates = steps_done * (self.groups if self.per_group else 1)
        for layer in self._updated:
            count = self.layers[layer][0].num_batches_tracked
            if count is not None:
                count.fill_(self._first_counts[layer] + updates)
        return self._buffers(range(len(self.layers)))
