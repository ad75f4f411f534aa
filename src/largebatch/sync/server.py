"""Parameter servers. Rank 0 is the server, and a worker too."""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, distributed

from largebatch.methods import AsynchronousServer
from largebatch.optim.optimizer import Optimizer
from largebatch.sync.allreduce import AllReduce
from largebatch.sync.combiner import MAX_PERIOD, Combiner, Turn, fill, flatten
from largebatch.sync.world import TIMEOUT, World


class SynchronousServer(Combiner):
    """Gradients go to the server, which alone updates, and weights come back."""

    def update(self, turn: Turn) -> None:
        if not self.world.connected:
            super().update(turn)
            return
        used_here = [weight.grad is not None for weight in self.weights]
        took_part = torch.tensor(used_here, dtype=self.weights[0].dtype, pin_memory=self.world.device.type == "cuda")
        took_part = took_part.to(self.world.device, non_blocking=True)
        gradients = self.gradients()
        distributed.reduce(total := flatten([*gradients, took_part]), 0)
        if self.world.leader:
            fill([*gradients, took_part], total / self.world.size)
            if not all(used_here):  # only then must the server wait for the device, to hear from the others
                for weight, share in zip(self.weights, took_part.tolist(), strict=True):
                    weight.grad = weight.grad if share else None  # then it is neither decayed nor carried on
            super().update(turn)
        distributed.broadcast(weights := flatten(self.weights), 0)
        fill(self.weights, weights)


class Ledger:
    """Which version of the weights each busy worker holds, and whose update may come next."""

    def __init__(self, max_staleness: int | None) -> None:
        self.limit = math.inf if max_staleness is None else max_staleness
        self.version = 0  # updates so far
        self.held: dict[int, int] = {}

    def allows(self, worker: int) -> bool:
        """Whether, after its update, the others could all be within the limit, taken oldest first."""
        others = sorted(version for other, version in self.held.items() if other != worker)
        return all(self.version + place - version <= self.limit for place, version in enumerate(others, 1))

    def record(self, worker: int, goes_on: bool) -> int:
        """Returns the update's staleness."""
        staleness = self.version - self.held.pop(worker)
        self.version += 1
        if goes_on:
            self.held[worker] = self.version
        return staleness


class Asynchronous(Combiner):
    """Each worker sends the gradient of its share of a batch and gets the weights as they then are. Each update has
    a `workers`-th of the rate, so that a step's updates go as far as one synchronous update would.

    The server works on the CPU, over gloo, with a thread for each worker.
    """

    def __init__(self, settings: AsynchronousServer, world: World, optimizer: Optimizer, all_reduce: AllReduce) -> None:
        super().__init__(world, optimizer, all_reduce)
        self.period = MAX_PERIOD
        self.group: Any = distributed.new_group(backend="gloo", timeout=TIMEOUT)
        self.serving: list[Future[None]] = []
        self.error: BaseException | None = None  # the first in any of the server's threads
        if world.leader:
            self.server = optimizer.copy_on_cpu()
            self.master = [slot.weight for slot in self.server.slots.values()]
            for weight in self.master:
                weight.grad = torch.zeros_like(weight)
            self.ledger, self.changed = Ledger(settings.max_staleness), threading.Condition()
            self.threads = ThreadPoolExecutor(world.size - 1)

    def begin(self) -> None:
        if self.world.leader and not self.serving:
            fill(self.master, flatten(self.weights))
            self.ledger.held = dict.fromkeys(range(self.world.size), self.ledger.version)
            self.serving = [self.threads.submit(self._serve, worker) for worker in range(1, self.world.size)]
            for serving in self.serving:
                serving.add_done_callback(self._wake_if_failed)

    def _wake_if_failed(self, serving: Future[None]) -> None:
        if error := serving.exception():
            with self.changed:
                self.error = self.error or error
                self.changed.notify_all()

    def _serve(self, worker: int) -> None:
        """Until the ranks next meet."""
        header, gradient = torch.zeros(4, dtype=torch.float64), flatten(self.master)
        while True:
            for message in (header, gradient):
                distributed.recv(message, worker, self.group)
            if (weights := self._apply(worker, header, gradient)) is None:
                return
            distributed.send(weights, worker, self.group)

    def _apply(self, worker: int, header: Tensor, gradient: Tensor) -> Tensor | None:
        """Returns the new weights, if the worker goes on."""
        step, lr, decays, meets = header.tolist()
        with self.changed:
            self.changed.wait_for(lambda: self.error or self.ledger.allows(worker))
            if self.error:
                raise self.error
            fill(self.server.gradients(), gradient)
            self.server.decays = bool(decays)
            self.server.step(lr / self.world.size)
            staleness = self.ledger.record(worker, goes_on=not meets)
            self.rows.append(
                {"step": int(step), "worker": worker, "update": self.ledger.version, "staleness": staleness}
            )
            self.changed.notify_all()
            return None if meets else flatten(self.master)

    def update(self, turn: Turn) -> None:
        header = torch.tensor([turn.step, turn.lr, self.optimizer.decays, turn.meets], dtype=torch.float64)
        message = flatten(self.gradients()).cpu()
        if self.world.leader:
            newest = self._apply(0, header, message)
            while turn.meets and self.serving:
                self.serving.pop().result()
            message = flatten(self.master) if newest is None else newest
        else:
            for part in (header, message):
                distributed.send(part, 0, self.group)
            if not turn.meets:
                distributed.recv(message, 0, self.group)
        if turn.meets:
            distributed.broadcast(message, 0, self.group)
        fill(self.weights, message)

    def own_state(self) -> dict[str, Any]:
        return {"server": self.server.state_dict(), "version": self.ledger.version} if self.world.leader else {}

    def load_own_state(self, saved: dict[str, Any]) -> None:
        if self.world.leader:
            self.server.load_state_dict(saved["server"])
            self.ledger.version = saved["version"]
