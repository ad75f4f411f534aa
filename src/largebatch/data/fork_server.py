"""Starting loader workers without forking a process in which NCCL runs, which may deadlock (torch's DDP says so).

A rank forks a server before it joins the others, and the server forks the workers. multiprocessing's "forkserver"
would import torch anew, run the main module again in every worker, and die of SLURM's warning signal.
"""

import os
import signal
import socket
import traceback
from collections.abc import Callable, Sequence
from typing import NoReturn

from largebatch.process import die_with_parent
from largebatch.pulse import STOP_SIGNALS

MAX_DESCRIPTORS = 8

Main = Callable[[int, Sequence[int]], object]  # takes its parent's id and the descriptors that it was sent


class ForkServer:
    """It ends with the process that made it, and its children end with it."""

    def __init__(self, main: Main) -> None:
        self._requests, theirs = socket.socketpair()
        parent = os.getpid()
        if os.fork() == 0:
            self._requests.close()
            _exit_after(lambda: _serve(parent, theirs, main))
        theirs.close()

    def start(self, descriptors: Sequence[int]) -> None:
        """Have a new process run `main`, with copies of these file descriptors."""
        socket.send_fds(self._requests, [b"."], descriptors)


def _serve(parent: int, requests: socket.socket, main: Main) -> None:
    die_with_parent(parent)
    for number in (*STOP_SIGNALS, signal.SIGCHLD):  # with SIGCHLD ignored, the kernel reaps the children
        signal.signal(number, signal.SIG_IGN)
    server = os.getpid()
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1, MAX_DESCRIPTORS)
        if not request:
            return
        if os.fork() == 0:
            requests.close()
            _exit_after(lambda: main(server, descriptors))  # noqa: B023 (called at once)
        for descriptor in descriptors:
            os.close(descriptor)


def _exit_after(work: Callable[[], object]) -> NoReturn:
    """A forked child must never return into its parent's code."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
