"""The `TCPStore` at which the slice's hosts meet, as often as they like.

Rank 0 serves one store for as long as its Python lives, since an old model may keep an old store's port. Each process
group gets keys of its own there. Every wait can be interrupted.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
import time
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

ADDRESS, PORT = "TPUKERNEL_MASTER_ADDR", "TPUKERNEL_MASTER_PORT"
INTERFACE = "GLOO_SOCKET_IFNAME"
NOTICE_AFTER = 10.0
LONGEST_PAUSE = 0.1
# Linux's request for an interface's IPv4 address.
SIOCGIFADDR = 0x8915

_server: Any = None


def _is_numeric(address: str) -> bool:
    return ":" in address or address.replace(".", "").isdigit()


def _interface_towards(address: str) -> str | None:
    names = [name for _, name in socket.if_nameindex()]
    if address.startswith("127."):
        return next((name for name in names if name in ("lo", "lo0")), None)
    import fcntl

    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.connect((address, 9))  # It sends nothing.
        own = socket.inet_aton(udp.getsockname()[0])
        for name in names:
            with contextlib.suppress(OSError):  # It has no address.
                if fcntl.ioctl(udp, SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == own:
                    return name
    return None


def choose_interface(*, may_resolve: bool) -> None:
    """Gloo would listen on the address of this machine's name, which may be loopback on a VM and public on a laptop."""
    address = os.environ[ADDRESS]
    if INTERFACE not in os.environ and (may_resolve or _is_numeric(address)) and (name := _interface_towards(address)):
        os.environ[INTERFACE] = name


def _slice_id() -> str:
    """Keeps two slices apart that have the same port by chance."""
    name = os.environ.get("TPUKERNEL_LASTING", "")
    if folder := os.environ.get("TPUKERNEL_HOST_DIR"):
        with contextlib.suppress(OSError), open(os.path.join(folder, "id")) as file:
            name = file.read()
    return f"{zlib.crc32(os.fsencode(name)):x}"


def _serve(address: str, port: int) -> None:
    global _server
    if _server is not None:
        return
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    is_dual = not _is_numeric(address) and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            (address if _is_numeric(address) else "", port),
            family=socket.AF_INET6 if is_dual else family,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=is_dual,
        )
    except OSError as cause:
        raise RuntimeError(
            f"rank 0 can't listen on {address}, port {port}, for the other hosts: {os.strerror(cause.errno or 0)}. "
            f"End the program that has the port, or set {PORT} to another on every host."
        ) from None
    _server = sys.modules["torch.distributed"].TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _is_listening(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), 1).close()
    except OSError:  # A pod's name, too, may not resolve yet.
        return False
    return True


def connect() -> Any:
    """A connection of the caller's own, once rank 0 serves."""
    dist = sys.modules["torch.distributed"]
    store = dist.TCPStore(os.environ[ADDRESS], int(os.environ[PORT]), timeout=timedelta(seconds=60))
    return dist.PrefixStore(_slice_id(), store)


class Rendezvous:
    """One call of `init_process_group` on every host."""

    def __init__(self, timeout: timedelta) -> None:
        self._rank, self._hosts = int(os.environ["TPUKERNEL_RANK"]), int(os.environ["TPUKERNEL_HOSTS"])
        self._began, self._seconds, self._has_told = time.monotonic(), timeout.total_seconds(), False

    def _wait(self, is_over: Callable[[], bool], whom: Callable[[], str]) -> None:
        while not is_over():
            waited = time.monotonic() - self._began
            if waited > self._seconds:
                raise TimeoutError(
                    f"`init_process_group` waited {self._seconds:g} s for {whom()}. Every host must call it."
                )
            if waited > NOTICE_AFTER and self._rank == 0 and not self._has_told:
                self._has_told = True
                print(f"`init_process_group` waits for {whom()}. Every host must call it.", file=sys.stderr, flush=True)
            time.sleep(min(0.002 + waited / 16, LONGEST_PAUSE))

    def meet(self, current: str) -> tuple[Any, str]:
        """Gives the store and the name of the hosts' world. That is `current` if every host still has that one."""
        address, port = os.environ[ADDRESS], int(os.environ[PORT])
        if self._rank == 0:
            _serve(address, port)
        self._wait(lambda: _is_listening(address, port), lambda: f"rank 0, at {address}, port {port}")
        choose_interface(may_resolve=True)
        store, key, ticket = connect(), f"waiting/{self._rank}", os.urandom(8).hex()
        try:
            store.set(key, f"{ticket} {current}")
            if self._rank == 0:
                self._admit(store)
            self._wait(lambda: store.check([ticket]), lambda: "the other hosts")
        except (KeyboardInterrupt, TimeoutError):
            store.delete_key(key)
            raise
        world = store.get(ticket).decode()
        store.delete_key(ticket)
        return store, world

    def _admit(self, store: Any) -> None:
        keys = [f"waiting/{rank}" for rank in range(self._hosts)]

        def absent() -> str:
            ranks = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
            return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:8])}{' and more' * (len(ranks) > 8)}"

        self._wait(lambda: store.check(keys), absent)
        tickets, worlds = zip(*(each.decode().split(" ") for each in store.multi_get(keys)), strict=True)
        for key in keys:
            store.delete_key(key)
        world = worlds[0] if worlds[0] and len(set(worlds)) == 1 else os.urandom(8).hex()
        store.multi_set(list(tickets), [world] * len(tickets))
