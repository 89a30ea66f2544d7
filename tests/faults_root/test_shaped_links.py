"""Pushes between machines that have links of their own, and what can be seen on those links."""

import contextlib
import hashlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jupyter_kernel import Kernel
from local_slice import User, wait_for
from process_faults import frozen
from shaped_network import CONTROLLER, SWITCH, Network, slice_on

import tpukernel

HOSTS, MEGABITS = 5, 80
DATA = random.Random(0).randbytes(16_000_000)
CHECK = f"assert __import__('hashlib').sha256(data).hexdigest() == {hashlib.sha256(DATA).hexdigest()!r}"
ALL_PROTOCOLS = socket.htons(3)
SO_RCVBUFFORCE = 33


class Bench:
    def __init__(self, user, network, hosts, files):
        self.user, self.network, self.hosts, self.files = user, network, hosts, files
        hosts.run("data = 'old'", quiet=True)
        self._before = {machine: network.traffic(machine) for machine in (CONTROLLER, *range(HOSTS))}

    def copies(self, machine):
        """How many it has received and sent."""
        counts = zip(self.network.traffic(machine), self._before[machine], strict=True)
        return [(now - before) / len(DATA) for now, before in counts]

    def states(self):
        return [host["state"] for host in self.hosts.status()["hosts"]]

    def pids(self, rank):
        host = self.hosts.status()["hosts"][rank]
        return host["engine_pid"], host["worker_pid"]

    @contextlib.contextmanager
    def pushing(self, data=DATA):
        """Enters once the last host has a part of it."""
        with ThreadPoolExecutor(1) as pool:
            push = pool.submit(self.hosts.push, {"data": data})
            wait_for(lambda: self.copies(HOSTS - 1)[0] > 0.2, "a part of the push")
            yield push

    def block(self, rank, *others):
        self.network.run(rank, "ip", *(f"route add blackhole {self.network.address(other)}" for other in others))


@pytest.fixture
def bench(tmp_path):
    with User(tmp_path) as user, Network(HOSTS, MEGABITS) as network, slice_on(network, user) as (hosts, files):
        yield Bench(user, network, hosts, files)


def test_the_controller_sends_one_copy_and_each_host_gets_one_and_nothing_is_readable_on_the_way(bench):
    packets = []
    with bench.network.inside(SWITCH), socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS) as tap:
        # It holds all that passes, so none is missed.
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 500 << 20)
        bench.hosts.push({"data": DATA, "words": b"a secret of the data " * 20_000})
        assert "A SECRET" in bench.hosts.run(f"{CHECK}\nprint('a secret of the code'.upper())").text
        assert bench.hosts.pull("words", targets=2).startswith(b"a secret")
        with contextlib.suppress(BlockingIOError):
            while True:
                packets.append(tap.recv(1 << 17, socket.MSG_DONTWAIT))
    assert 1 < bench.copies(CONTROLLER)[1] < 1.25 and all(1 < bench.copies(rank)[0] < 1.25 for rank in range(HOSTS))
    seen = b"".join(packets)
    assert len(seen) > HOSTS * len(DATA) and b"tpukern1" in seen
    assert not [text for text in (b"a secret", b"A SECRET", b"<IDS|MSG>", b"msg_type") if text in seen]


def test_plain_text_is_taken_only_on_the_controllers_loopback(bench):
    fields = json.loads(bench.files["engine"].read_text())
    address, greeting = bench.network.address(CONTROLLER), b"\xff" + bytes(8) + b"\x7f"

    def answer(host, port):
        with socket.create_connection((host, port), timeout=30) as peer, contextlib.suppress(ConnectionResetError):
            peer.sendall(greeting)
            return peer.recv(1)

    assert answer("127.0.0.1", fields["registration"]) == answer("127.0.0.1", fields["mux"]) == b"\xff"
    with bench.network.inside(0):
        assert not answer(address, fields["registration"])
        for port in "mux", "control", "iopub", "hb_ping":
            with pytest.raises(ConnectionRefusedError):
                answer(address, fields[port])


def test_a_host_that_dies_is_passed_by_and_named(bench):
    with bench.pushing() as push:
        os.kill(bench.pids(1)[0], signal.SIGKILL)
    with pytest.raises(tpukernel.CellError, match=r"\[1\]"):
        push.result()
    bench.hosts.run(CHECK, targets="0,2-4", quiet=True)
    assert bench.copies(CONTROLLER)[1] < 1.5 and bench.copies(HOSTS - 1)[0] < 1.25


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_host_holds_no_other_up_and_goes_on_from_where_it_was(bench, rank):
    pids = bench.pids(rank)
    with bench.pushing() as push, frozen(*pids):
        wait_for(lambda: bench.copies(HOSTS - 1)[0] > 1, "the last host to have it all")
    push.result()
    wait_for(lambda: set(bench.states()) == {"idle"}, "the host to be seen to run again")
    bench.hosts.run(CHECK, quiet=True)
    assert bench.copies(HOSTS - 1)[0] < 1.25


def test_a_slow_host_holds_no_other_up(bench):
    with bench.pushing() as push:
        bench.network.shape(1, 1)
        wait_for(lambda: bench.copies(HOSTS - 1)[0] > 1, "the last host to have it all")
        behind = bench.copies(1)[0]
        bench.network.shape(1, MEGABITS)
    push.result()
    bench.hosts.run(CHECK, quiet=True)
    assert behind < 0.9


def test_a_notebook_shows_how_far_a_long_push_is(bench):
    shown = []
    with Kernel(bench.user, TPUKERNEL_CONNECTION_FILE=str(bench.files["client"])) as kernel:
        kernel.run("%load_ext tpukernel\ndata = bytes(40 << 20)")
        kernel.client.execute_interactive("%pxpush data", output_hook=lambda message: shown.append(message["content"]))
    assert re.search(r"Sent \d+ MiB of 40 MiB, [\d.]+ [KM]iB/s, \S+ left", str(shown)), shown


def test_so_does_python_in_a_terminal(bench):
    code = "import sys, tpukernel; tpukernel.connect(connection_file=sys.argv[1]).push({'data': bytes(40 << 20)})"
    command = [sys.executable, "-c", code, bench.files["client"]]
    screen, terminal = os.openpty()
    with subprocess.Popen(command, env=bench.user.env, stderr=terminal) as python, open(screen, "rb", 0) as screen:
        os.close(terminal)
        shown = ""
        with contextlib.suppress(OSError):  # Its last writer has gone.
            while more := screen.read(4096):
                shown += more.decode()
    assert python.returncode == 0, shown
    assert re.search(r"Sent \d+ MiB of 40 MiB, [\d.]+ [KM]iB/s, \S+ left", shown), shown
    assert "Sent" not in shown.rpartition("\r\x1b[K")[2]


def test_hosts_that_reach_no_other_get_it_from_the_controller(bench, capsys):
    for rank in range(HOSTS):
        bench.block(rank, *(other for other in range(HOSTS) if other != rank))
    bench.hosts.push({"data": DATA})
    bench.hosts.run(CHECK, quiet=True)
    warning = r"ranks? \S+ could fetch from no other host, so the controller sends each a copy"
    assert re.search(warning, "".join(capsys.readouterr()))


def test_a_host_that_lags_while_the_others_take_another_push_is_not_thought_cut_off(bench, capsys):
    engine, _ = bench.pids(HOSTS - 1)
    with tpukernel.connect(connection_file=bench.files["client"]) as other, bench.pushing() as push, frozen(engine):
        other.push({"more": bytes(1 << 20)}, targets=range(HOSTS - 1))
    push.result()
    wait_for(lambda: set(bench.states()) == {"idle"}, "the host to be seen to run again")
    bench.hosts.run(CHECK, quiet=True)
    assert "the controller sends each a copy" not in "".join(capsys.readouterr())


def test_one_broken_path_costs_the_controller_no_second_copy(bench):
    bench.block(2, 3)
    bench.hosts.push({"data": DATA})
    bench.hosts.run(CHECK, quiet=True)
    assert bench.copies(CONTROLLER)[1] < 1.25


def test_an_interrupted_push_changes_nothing(bench):
    with bench.pushing() as push:
        bench.network.shape(CONTROLLER, 8)
        bench.hosts.interrupt(cell=bench.hosts.status()["hosts"][0]["cell"])
    assert isinstance(push.exception(), tpukernel.CellInterrupted)
    wait_for(lambda: set(bench.states()) == {"idle"}, "the first host to hear of it")
    bench.hosts.run("assert data == 'old'", quiet=True)
    assert bench.copies(CONTROLLER)[1] < 1


def test_a_value_that_changes_before_it_is_read_again_fails_the_push(bench):
    data, pids = np.zeros(40_000_000, "u1"), bench.pids(0)
    with bench.pushing(data) as push:
        # The hosts behind it fall so far back that the controller no longer holds what they lack.
        bench.network.shape(1, 1)
        wait_for(lambda: bench.copies(0)[0] * len(DATA) > 25_000_000, "the first host to be far ahead")
        data[:] = 1
        with frozen(*pids):
            wait_for(lambda: bench.states()[-1] == "idle", "the push to end on the last host")
        bench.network.shape(1, MEGABITS)
    with pytest.raises(tpukernel.Error, match="a value changed while it was being pushed"):
        push.result()
    bench.hosts.run("assert data == 'old'", targets="1-4", quiet=True)


def test_a_push_ends_with_the_python_that_sends_it(bench):
    code = "import sys, tpukernel; tpukernel.connect(connection_file=sys.argv[1]).push({'data': bytes(10**9)})"
    with subprocess.Popen([sys.executable, "-c", code, bench.files["client"]]) as sender:
        wait_for(lambda: bench.copies(0)[0] > 0.2, "a part of the push")
        sender.kill()
    # Sooner than the controller gives up on a client that is only cut off.
    wait_for(lambda: set(bench.states()) == {"idle"}, "the push to end", timeout=60)
    bench.hosts.run("assert data == 'old'", quiet=True)
