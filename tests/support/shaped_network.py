"""Machines as network namespaces on one switch, each behind a link of a set rate. It needs root, `ip` and `tc`."""

import contextlib
import ctypes
import os
import subprocess

from local_slice import wait_for

import tpukernel

CLONE_NEWNET = 0x40000000
HERE = "/proc/thread-self/ns/net"
SWITCH, CONTROLLER = "switch", "controller"
libc = ctypes.CDLL(None, use_errno=True)


def check(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Network:
    """A machine is `CONTROLLER` or a rank. No namespace has a name, so each goes with its last process."""

    def __init__(self, hosts, megabits):
        self.hosts, self._spaces = hosts, {}
        self._add(SWITCH)
        self.run(SWITCH, "ip", "link add switch up type bridge")
        for machine in CONTROLLER, *range(hosts):
            self._add(machine)
            space, port = f"/proc/{os.getpid()}/fd/{self._spaces[machine]}", self._port(machine)
            self.run(SWITCH, "ip", f"link add {port} up master switch type veth peer name eth0 netns {space}")
            self.run(machine, "ip", f"address add {self.address(machine)}/16 dev eth0", "link set eth0 up")
            self.shape(machine, megabits)

    def _add(self, machine):
        with self._returning():
            check(libc.unshare(CLONE_NEWNET))
            self._spaces[machine] = os.open(HERE, os.O_RDONLY)
        self.run(machine, "ip", "link set lo up")

    @contextlib.contextmanager
    def _returning(self):
        with open(HERE) as home:
            try:
                yield
            finally:
                check(libc.setns(home.fileno(), CLONE_NEWNET))

    @contextlib.contextmanager
    def inside(self, machine):
        """The sockets and processes that this thread makes meanwhile are on that machine."""
        with self._returning():
            check(libc.setns(self._spaces[machine], CLONE_NEWNET))
            yield

    def run(self, machine, program, *lines):
        with self.inside(machine):
            subprocess.run([program, "-batch", "-"], input="\n".join(lines), text=True, check=True)

    def _port(self, machine):
        return "hub" if machine == CONTROLLER else f"host{machine}"

    def address(self, machine):
        return "10.77.0.1" if machine == CONTROLLER else f"10.77.1.{machine + 1}"

    def shape(self, machine, megabits):
        """In both directions."""
        bucket = f"root tbf rate {megabits}mbit burst 32kb latency 200ms"
        self.run(machine, "tc", f"qdisc replace dev eth0 {bucket}")
        self.run(SWITCH, "tc", f"qdisc replace dev {self._port(machine)} {bucket}")

    def traffic(self, machine):
        """The bytes that it has received and sent."""
        with self.inside(machine), open("/proc/thread-self/net/dev") as devices:
            counts = next(line.split(":")[1].split() for line in devices if "eth0:" in line)
        return int(counts[0]), int(counts[8])

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for space in self._spaces.values():
            os.close(space)


@contextlib.contextmanager
def slice_on(network, user):
    """A controller and an engine on each host. The client is on the controller's machine, as its Jupyter is."""
    profile, processes = user.folder / f"profile-{network.hosts}", []
    files = {side: profile / f"security/ipcontroller-{side}.json" for side in ("client", "engine")}
    flags = [
        "--ip",
        "0.0.0.0",
        "--location",
        network.address(CONTROLLER),
        "--hosts",
        network.hosts,
        "--plain-on-loopback",
    ]
    try:
        with network.inside(CONTROLLER):
            processes.append(user.start("controller", "--profile-dir", profile, *flags, stdout=subprocess.DEVNULL))
        for rank in range(network.hosts):
            with network.inside(rank):
                env = {"TPUKERNEL_RANK": str(rank)}
                processes.append(user.start("engine", "--file", files["engine"], env=env, stdout=subprocess.DEVNULL))
        wait_for(files["client"].exists)
        with network.inside(CONTROLLER), tpukernel.connect(connection_file=files["client"]) as hosts:
            wait_for(lambda: all(host["state"] == "idle" for host in hosts.status()["hosts"]), "every host")
            yield hosts, files
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()
        for file in files.values():
            file.unlink(missing_ok=True)
