"""What processes cost, from Linux's /proc."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil

MB = 1e6


def timed(work, *arguments, **options):
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def family(pids):
    """The processes and all their descendants."""
    roots = [psutil.Process(pid) for pid in pids]
    return {process.pid for root in roots for process in [root, *root.children(recursive=True)]}


def pss(pids):
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids)


def anonymous(pid):
    """The memory that is the process's own, without the pages of its program's file."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def cpu_seconds(pids):
    """From each process's CPU clock, as clock_getcpuclockid(3) names it, which counts threads that have ended."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def reset_peak(pids):
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def peak(pids):
    """The sum of the processes' highest resident memory since `reset_peak`."""
    lines = (line for pid in pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))
