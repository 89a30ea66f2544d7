"""The real controller, with engines that speak the protocol but run no Python."""

import json
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import meters
from local_slice import wait_for

import tpukernel

# Hosts times cells, so that every size is measured for about as long.
ANSWERS = 150_000


def build_engines():
    command = "cargo build --release --locked --package tpukernel-wire --example bench_engines --message-format json"
    built = subprocess.run(command.split(), cwd=Path(__file__).parent, check=True, stdout=subprocess.PIPE, text=True)
    return next(filter(None, (json.loads(line).get("executable") for line in built.stdout.splitlines())))


def usual_file_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def measure(user, engines_program, hosts):
    profile = Path(tempfile.mkdtemp(dir=user.folder))
    flags = ["--profile-dir", profile, "--state-dir", profile / "state", "--hosts", hosts]
    processes = [user.start("controller", *flags, stdout=subprocess.DEVNULL, preexec_fn=usual_file_limit)]
    controller = [processes[0].pid]
    try:
        wait_for((profile / "security/ipcontroller-client.json").exists)
        with tpukernel.connect(connection_file=profile / "security/ipcontroller-client.json") as slice:
            start = time.perf_counter()
            processes.append(
                subprocess.Popen([engines_program, profile / "security/ipcontroller-engine.json", str(hosts)])
            )
            wait_for(lambda: all(host["state"] == "idle" for host in slice.status()["hosts"]), "every engine")
            registered = time.perf_counter() - start
            before, times = meters.cpu_seconds(controller), []
            for _ in range(cells := ANSWERS // hosts):
                start = time.perf_counter()
                assert slice.run("print('hello')", quiet=True).text == f"[0-{hosts - 1}] hello\n"
                times.append(time.perf_counter() - start)
            cpu = (meters.cpu_seconds(controller) - before) / cells
            return (
                registered,
                statistics.median(times),
                cpu / hosts,
                meters.anonymous(*controller) / hosts,
                meters.pss(controller),
            )
    finally:
        for process in reversed(processes):
            process.kill()
            process.wait()
