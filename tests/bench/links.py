"""What loopback hides: machines behind slow links, a far laptop, and a push that no controller should hold."""

import asyncio
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ipyparallel
import meters
import numpy as np
from local_slice import wait_for
from meters import timed
from shaped_network import CONTROLLER, Network, slice_on

import tpukernel

# Two cores carry 64 such links with room to spare.
MEGABITS = 20
BYTES = 16_000_000
PEER_HOSTS = 16
ROUND_TRIP = 0.1
LARGE = 4 * 10**9
ARRAY = np.random.default_rng(0).random(BYTES // 8)
CHECK = f"assert array.nbytes == {BYTES} and array[-1] == {float(ARRAY[-1])}"
MONARCH_PORT = 26600
MONARCH_HOST = """
import sys, monarch.actor
monarch.actor.run_worker_loop_forever(ca="trust_all_connections", address=sys.argv[1])
"""
MONARCH_CLIENT = f"""
import sys, time, monarch.actor, numpy
monarch.actor.enable_transport(sys.argv[1])
from monarch_shell import Shell, be_patient, px
be_patient()
hosts = monarch.actor.attach_to_workers(ca="trust_all_connections", workers=sys.argv[2:])
shells = hosts.spawn_procs().spawn("shells", Shell)
px(shells, "import numpy")
array, start = numpy.random.default_rng(0).random({BYTES // 8}), time.perf_counter()
shells.push.call({{"array": array}}).get()
print(time.perf_counter() - start, flush=True)
px(shells, {CHECK!r})
"""


@contextlib.contextmanager
def programs(network, user):
    """Gives a function that starts Python on a machine."""
    started = []

    def start(machine, *words, **options):
        env = {**user.env, "PYTHONPATH": str(Path(__file__).parent), "TMPDIR": str(user.folder)}
        options = {"stderr": subprocess.DEVNULL, **options}
        with network.inside(machine):
            started.append(subprocess.Popen([sys.executable, *map(str, words)], env=env, text=True, **options))
        return started[-1]

    try:
        yield start
    finally:
        meters.kill(meters.family(process.pid for process in started if process.poll() is None))
        for process in started:
            process.wait()


def plain_copy(network):
    with network.inside(0), socket.create_server((network.address(0), 0)) as server, ThreadPoolExecutor(1) as pool:

        def receive():
            with server.accept()[0] as peer:
                assert peer.recv_into(bytearray(BYTES), BYTES, socket.MSG_WAITALL) == BYTES
                peer.send(b".")

        def send():
            with network.inside(CONTROLLER), socket.create_connection(server.getsockname()) as peer:
                peer.sendall(ARRAY)
                assert peer.recv(1)

        pool.submit(receive)
        return timed(send)


def ours(network, user):
    """The seconds of a push to one host and to all, and the copies that the controller sent for the second."""
    with slice_on(network, user) as (hosts, _):
        hosts.run("import numpy", quiet=True)
        one = timed(hosts.push, {"array": ARRAY}, targets=0)
        before = network.traffic(CONTROLLER)[1]
        everyone = timed(hosts.push, {"array": ARRAY})
        copies = (network.traffic(CONTROLLER)[1] - before) / BYTES
        hosts.run(CHECK, quiet=True)
    return one, everyone, copies


def with_ipyparallel(network, user):
    """All its views send each copy from the controller's machine."""
    profile = user.folder / "ipyparallel"
    flags, file = ["--profile-dir", profile, "--log-level=50"], profile / "security/ipcontroller-client.json"
    patience = ["--HeartMonitor.max_heartmonitor_misses=1000", "--IPController.registration_timeout=600"]
    with programs(network, user) as start:
        start(CONTROLLER, "-m", "ipyparallel.controller", f"--ip={network.address(CONTROLLER)}", *flags, *patience)
        wait_for(file.with_name("ipcontroller-engine.json").exists)
        for rank in range(network.hosts):
            start(rank, "-m", "ipyparallel.engine", "--timeout=600", "--IPEngine.max_heartbeat_misses=0", *flags)
        with network.inside(CONTROLLER), ipyparallel.Client(str(file)) as client:
            client.wait_for_engines(network.hosts, timeout=600, interactive=False)
            view = client.broadcast_view(is_coalescing=True)
            view.execute("import numpy", block=True)
            seconds = timed(view.push, {"array": ARRAY}, block=True)
            client[:].execute(CHECK, block=True)
    return seconds


def with_monarch(network, user):
    addresses = [f"tcp://{network.address(machine)}:{MONARCH_PORT}" for machine in (CONTROLLER, *range(network.hosts))]
    with programs(network, user) as start:
        for rank, address in enumerate(addresses[1:]):
            start(rank, "-c", MONARCH_HOST, address)
        client = start(CONTROLLER, "-c", MONARCH_CLIENT, *addresses, stdout=subprocess.PIPE, stderr=None)
        seconds = client.communicate()[0]
        assert client.returncode == 0
    return float(seconds)


def pushes(user, hosts, with_peers):
    figures = {}
    for count in PEER_HOSTS, hosts:
        with Network(count, MEGABITS) as network:
            figures[count] = ours(network, user)
            if count == PEER_HOSTS:
                figures["plain"] = plain_copy(network)
            if count == PEER_HOSTS and with_peers:
                figures |= {"ipyparallel": with_ipyparallel(network, user), "Monarch": with_monarch(network, user)}
    return figures


@contextlib.contextmanager
def far_away(port):
    """Gives a port that leads to that one, with `ROUND_TRIP` added."""

    async def pass_on(reader, writer):
        while data := await reader.read(1 << 16):
            loop.call_later(ROUND_TRIP / 2, writer.write, data)
        loop.call_later(ROUND_TRIP, writer.close)

    async def connect(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pass_on(near_reader, far_writer), pass_on(far_reader, near_writer))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.run_until_complete(asyncio.wait([*asyncio.all_tasks(loop), loop.create_task(server.wait_closed())]))
        loop.close()


def from_afar(user, hosts):
    """The round trips of a cell that prints, and the controller's most memory during a large push."""
    user.up(hosts)
    fields, file = json.loads(user.connection_file.read_text()), user.folder / "far.json"
    with far_away(fields["registration"]) as port:
        file.write_text(json.dumps({**fields, "registration": port}))
        with tpukernel.connect(connection_file=file) as far:
            trips = statistics.median(timed(far.run, "print('hello')", quiet=True) for _ in range(21)) / ROUND_TRIP
    with tpukernel.connect(connection_file=user.connection_file) as near:
        controller = [near.status()["controller_pid"]]
        meters.reset_peak(controller)
        near.push({"large": np.zeros(LARGE, "u1")}, targets=0)
        near.run(f"assert large.nbytes == {LARGE}", targets=0, quiet=True)
        memory = meters.peak(controller)
    user("down", "--yes")
    return trips, memory
