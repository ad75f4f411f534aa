"""Dealing a machine to the runs of a local grid. A slot is a GPU, or the cores of one rank."""

from largebatch.placement import MIN_GPU_WORK
from largebatch.task import Task


class Slots:
    def __init__(self, count: int, small_runs_each: int = 1) -> None:
        self.whole = small_runs_each
        self.room = [small_runs_each] * count

    def _need(self, task: Task) -> int:
        """A small run waits mostly for its host, so others can use its GPU meanwhile."""
        spec = task.spec
        if spec.network is None or spec.timing or task.placement.ranks > 1:
            return self.whole
        activations = spec.batch * spec.network.footprint(spec.transform.image_size, spec.arguments).activations
        return 1 if activations < 2 * MIN_GPU_WORK else self.whole

    def for_task(self, task: Task) -> list[int]:
        """The emptiest slots, in the order of `shares`, or none if it must wait. A timing runs alone."""
        count = len(self.room) if task.spec.timing else min(task.placement.ranks, len(self.room))
        chosen = sorted(range(len(self.room)), key=lambda slot: -self.room[slot])[:count]
        return sorted(chosen) if self.room[chosen[-1]] >= self._need(task) else []

    def take(self, task: Task, slots: list[int]) -> None:
        for slot in slots:
            self.room[slot] -= self._need(task)

    def give_back(self, task: Task, slots: list[int]) -> None:
        for slot in slots:
            self.room[slot] += self._need(task)
