"""This process's TCP connections: counting their bytes, and slowing them, which needs no privilege."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SO_MAX_PACING_RATE = 47  # bytes a second, from Linux's asm-generic/socket.h
BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in struct tcp_info of linux/tcp.h


def _connections() -> Iterator[socket.socket]:
    numbers = []
    for link in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):  # the listing's own descriptor
            if str(link.readlink()).startswith("socket:"):
                numbers.append(int(link.name))
    for number in numbers:
        with socket.socket(fileno=os.dup(number)) as copy:
            if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM:
                yield copy


def bytes_received() -> int:
    """Without the headers of TCP and IP."""
    records = (each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_RECEIVED.size) for each in _connections())
    return sum(BYTES_RECEIVED.unpack(record)[0] for record in records)


def slow_to(mbit: float) -> None:
    """The kernel then paces what each open connection sends."""
    for each in _connections():
        each.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, struct.pack("I", round(mbit * 1e6 / 8)))
