"""A baseline: bare IPython shells behind socket pairs, and plain copies over loopback."""

import socket
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import meters
from meters import timed

SHELL = """
import socket, sys
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
link, room = socket.socket(fileno=0), None
while order := link.recv(64):
    if order == b"cell":
        shell.run_cell("pass", store_history=True)
    else:
        port, size = map(int, order.split())
        room = room or bytearray(size)
        with socket.create_connection(("127.0.0.1", port)) as source:
            assert source.recv_into(room, size, socket.MSG_WAITALL) == size
    link.send(b".")
"""


def measure(hosts, push_bytes, env):
    links, shells = [], []

    def everywhere(order, meanwhile=lambda: None):
        for link in links:
            link.send(order)
        meanwhile()
        assert all(link.recv(1) for link in links)

    def start():
        for _ in range(hosts):
            ours, theirs = socket.socketpair()
            links.append(ours)
            with theirs:
                shells.append(subprocess.Popen([sys.executable, "-c", SHELL], stdin=theirs, env=env))
        everywhere(b"cell")

    try:
        figures = {"start": timed(start), "host memory": meters.pss(shell.pid for shell in shells) / hosts}
        figures["empty"] = statistics.median(timed(lambda: everywhere(b"cell")) for _ in range(100))
        data = b"x" * push_bytes
        with socket.create_server(("127.0.0.1", 0), backlog=hosts) as server, ThreadPoolExecutor(4) as senders:

            def send(_):
                with server.accept()[0] as peer:
                    peer.sendall(data)

            order = f"{server.getsockname()[1]} {push_bytes}".encode()
            pushes = [timed(lambda: everywhere(order, lambda: list(senders.map(send, links)))) for _ in range(5)]
        return {**figures, "push": statistics.median(pushes)}
    finally:
        for shell in shells:
            shell.kill()
            shell.wait()
