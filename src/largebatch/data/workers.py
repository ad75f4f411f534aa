"""The processes that load batches. Orders are dealt to them in turn, so the results come back in order."""

import gc
import itertools
import multiprocessing
import os
import queue
import signal
import socket
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

import torch

from largebatch.data.canvases import Order
from largebatch.data.fork_server import ForkServer
from largebatch.data.handover import PREFETCH, Slots
from largebatch.errors import UserError
from largebatch.process import die_with_parent, keep_freed_memory

T = TypeVar("T")
Orders = Callable[[], Iterable[Order]]
Work = Callable[[Order, Slots], T]  # it must pickle, and may leave pixels in the slots

_server: ForkServer | None = None


def start_fork_server() -> None:
    """Call it before NCCL starts. From then on, workers are not forked from this process."""
    global _server
    _server = ForkServer(_serve_sent_work)


class WorkerPool(Generic[T]):
    """It yields each order's result, with the slots of the worker that made it.

    Lasting workers stay from one iteration to the next.
    """

    def __init__(self, work: Work[T], orders: Orders, count: int, lasting: bool) -> None:
        self.work, self.orders, self.count, self.lasting = work, orders, count, lasting
        self._workers: list[_Worker] = []

    def __iter__(self) -> Iterator[tuple[T, Slots]]:
        """The workers start here, since the kernel ends a child with the thread that forked it."""
        workers = self._workers or [_Worker(self.work) for _ in range(self.count)]
        if self.lasting:
            self._workers = workers
        for worker in workers:
            worker.drop_results()
        return self._results(workers, iter(self.orders()))

    def _results(self, workers: list["_Worker"], orders: Iterator[Order]) -> Iterator[tuple[T, Slots]]:
        due: deque[_Worker] = deque()
        for worker, order in zip(workers * PREFETCH, orders, strict=False):
            worker.send(order)
            due.append(worker)
        try:
            while due:
                worker = due.popleft()
                result = worker.receive()
                for order in itertools.islice(orders, 1):
                    worker.send(order)
                    due.append(worker)
                yield result, worker.slots
        finally:
            for worker in () if self.lasting else workers:
                worker.end()


class _Worker:
    """The parent's side of one worker."""

    def __init__(self, work: Work[Any]) -> None:
        self.slots = Slots()
        self._owed = 0  # results
        ours, theirs = socket.socketpair()
        self._channel = Connection(os.dup(ours.fileno()))
        process = None
        with theirs:
            if _server:
                _server.start([theirs.fileno(), self.slots.descriptor])
                self._channel.send(work)
            else:
                arguments = (os.getpid(), theirs.fileno(), self.slots, work)
                process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
                process.start()
        self.end = weakref.finalize(self, _end, os.getpid(), ours, process)

    def send(self, order: Order) -> None:
        with suppress(ConnectionError):  # `receive` reports it
            self._channel.send(order)
        self._owed += 1

    def receive(self) -> Any:
        result = self._next_message()
        if isinstance(result, Exception):
            raise result
        return result

    def drop_results(self) -> None:
        """Those of an iteration that was left unfinished."""
        while self._owed:
            self._next_message()

    def _next_message(self) -> Any:
        self._owed -= 1
        try:
            return self._channel.recv()
        except (EOFError, OSError):
            raise RuntimeError("a loader worker has died, perhaps for lack of memory") from None


def _end(owner: int, channel: socket.socket, process: BaseProcess | None) -> None:
    if os.getpid() == owner:  # and not a later worker, which has a copy
        with channel:
            channel.shutdown(socket.SHUT_RDWR)  # unlike closing, this holds for every copy of the descriptor
        if process:
            process.join()


def _serve_sent_work(parent: int, descriptors: Sequence[int]) -> None:
    channel, memory = descriptors
    with Connection(os.dup(channel)) as first_message:
        work = first_message.recv()
    _serve(parent, channel, Slots(memory), work)


def _serve(parent: int, descriptor: int, slots: Slots, work: Work[Any]) -> None:
    _set_up_process(parent)
    channel = Connection(descriptor)
    orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
    threading.Thread(target=_take_orders, args=[channel, orders], daemon=True).start()
    while True:
        try:
            result = work(orders.get(), slots)
        except UserError as error:
            result = error
        except Exception:
            result = RuntimeError(f"in a loader worker:\n{traceback.format_exc()}")
        with suppress(ConnectionError):  # the parent has hung up, and the other thread ends the process
            channel.send(result)


def _take_orders(channel: Connection, orders: "queue.SimpleQueue[Order]") -> None:
    """In a thread, so that a large order and a large result never wait for each other."""
    with suppress(EOFError, OSError):
        while True:
            orders.put(channel.recv())
    os._exit(0)


def _set_up_process(parent: int) -> None:
    """The training process decides when to stop, and needs its workers until it has saved."""
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_when_told_by, args=[parent], daemon=True).start()
    torch.set_num_threads(1)
    keep_freed_memory()
    gc.freeze()  # a collection would write to the parent's objects, and so copy their pages


def _end_when_told_by(parent: int) -> None:
    """An exiting Python sends SIGTERM to its children and waits for them. SLURM's SIGTERM is only a warning."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
