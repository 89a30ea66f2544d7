"""The child `tpukernel bridge`, which has the client and the magics. `client/src/bridge` describes its messages."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import socket
import struct
import subprocess
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .errors import Error
from .locate import binary

NO_JOB = 0
HEADER, SIZE = struct.Struct(">QQ"), struct.Struct(">Q")
LARGE = 1 << 16

Buffers = Sequence[bytes | memoryview]
# Takes an event's kind, body and buffers, on the reading thread. If the child ends, it gets ("failed", Error, []).
Listener = Callable[[str, Any, list[memoryview]], None]

_bridges: weakref.WeakSet[Bridge] = weakref.WeakSet()


class _Reader:
    """Unlike a buffered file it has no lock, which a fork could find held."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._held = memoryview(b"")

    def _read(self, size: int) -> memoryview:
        data, self._held = self._held[:size], self._held[size:]
        if len(data) == size:
            return data
        # What follows a short frame comes with the same read.
        whole, filled = memoryview(bytearray(size + LARGE)), len(data)
        whole[:filled] = data
        while filled < size:
            if not (read := self._channel.recv_into(whole[filled:])):
                raise EOFError
            filled += read
        self._held = memoryview(bytes(whole[size:filled]))
        return whole[:size]

    def message(self) -> tuple[int, list[memoryview]]:
        job, frames = HEADER.unpack(self._read(HEADER.size))
        return job, [self._read(*SIZE.unpack(self._read(SIZE.size))) for _ in range(frames)]


def _joining_small(buffers: Buffers) -> Iterator[bytes | bytearray | memoryview]:
    small = bytearray()
    for buffer in buffers:
        is_large = memoryview(buffer).nbytes >= LARGE
        if is_large or len(small) >= LARGE:
            yield small
            small = bytearray()
        if is_large:
            yield buffer
        else:
            small += buffer
    yield small


def _write(connection: socket.socket, buffers: Buffers) -> None:
    for piece in filter(len, _joining_small(buffers)):
        connection.sendall(piece, getattr(socket, "MSG_NOSIGNAL", 0))


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="tpukernel", daemon=True)
    thread.start()
    return thread


class Bridge:
    def __init__(self, on_unasked: Listener) -> None:
        self.environment = dict(os.environ)
        self.has_ended = False
        self._on_unasked = on_unasked
        self._listeners: dict[int, Listener] = {}
        self._last_job = NO_JOB
        self._lock = threading.RLock()
        self._orders: queue.SimpleQueue[Buffers | None] = queue.SimpleQueue()
        command = [binary(), "bridge"]
        self._channel, theirs = socket.socketpair()
        _bridges.add(self)
        with theirs:
            try:
                # Jupyter signals a kernel's whole group. The child must outlive that, to withdraw queued cells.
                self._child = subprocess.Popen(
                    [*command, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            except OSError as cause:
                self._channel.close()
                raise Error(f"can't start {command[0]}: {cause.strerror}") from None
        self._channel.settimeout(None)
        self._writer = _start_thread(self._write_orders)
        _start_thread(self._read)

    def listen(self, listener: Listener) -> int:
        """Returns a new job's number."""
        with self._lock:
            if self.has_ended:
                raise self._ended()
            self._last_job += 1
            self._listeners[self._last_job] = listener
            return self._last_job

    def send(self, job: int, order: dict[str, Any], buffers: Buffers = ()) -> None:
        frames = [json.dumps(order, ensure_ascii=False).encode(errors="replace"), *buffers]
        sized = [part for frame in frames for part in (SIZE.pack(memoryview(frame).nbytes), frame)]
        self._orders.put([HEADER.pack(job, len(frames)), *sized])

    def close(self) -> None:
        """The child withdraws the cells that are waited for and have not begun, and ends."""
        self._orders.put(None)

    def _ended(self) -> Error:
        return Error(
            f"this Python's connection to the slice, the process `tpukernel bridge` ({self._child.pid}), has ended",
            "the next call starts another. A cell that had started runs on, and `%pxattach` follows it",
        )

    def _write_orders(self) -> None:
        """On a thread, where no interrupt can cut a message short. The reader reports a child that has gone."""
        with contextlib.suppress(OSError):
            while (order := self._orders.get()) is not None:
                _write(self._channel, order)
                del order  # It may be a view of the user's array.
            self._channel.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        reader = _Reader(self._channel)
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._deliver(*reader.message())
        finally:
            with self._lock:
                self.has_ended = True
            for listener in list(self._listeners.values()):
                listener("failed", self._ended(), [])
            self._listeners.clear()
            self._orders.put(None)
            self._child.wait()
            self._writer.join()
            self._channel.close()

    def _deliver(self, job: int, frames: list[memoryview]) -> None:
        listener = self._on_unasked if job == NO_JOB else self._listeners.get(job)
        try:
            ((kind, body),) = json.loads(bytes(frames[0])).items()
            if kind == "closed":
                del self._listeners[job]
            elif listener is not None:
                listener(kind, body, frames[1:])
        except Exception:
            # An output that can't be shown must not end every other job.
            with contextlib.suppress(OSError, ValueError):
                traceback.print_exc()


def _leave_to_the_parent() -> None:
    """A fork has none of the threads, and must not keep the parent's children alive. It starts its own."""
    for bridge in list(_bridges):
        bridge.has_ended = True
        bridge._channel.close()
    _bridges.clear()


os.register_at_fork(after_in_child=_leave_to_the_parent)
