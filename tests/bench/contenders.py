"""tpukernel, ipyparallel and Monarch, each driven from a real Jupyter kernel."""

import ast
import os
import statistics
import time
from pathlib import Path

import meters
from jupyter_kernel import Kernel

PUSH_BYTES = 16_000_000
FLOOD_LINES = 500
TASKS = 2000
# With its own timeouts, ipyparallel gives up on a slow machine while its engines start.
IPYPARALLEL_PATIENCE = {
    "EngineLauncher": {"engine_args": ["--timeout=600"]},
    "Cluster": {"controller_args": ["--IPController.registration_timeout=600"]},
}
VIEWS = ["rc[:]", "rc.broadcast_view()", "rc.broadcast_view(is_coalescing=True)"]


def flood(lines):
    return f"for line in range({lines}): print('line', line, flush=True)"


# No two hosts print the same, in anything but its last line.
DIFFERING = f"import os\nfor _ in range({FLOOD_LINES}): print(os.urandom(12).hex(), flush=True)\nprint('the end')"


class Notebook(Kernel):
    def patiently(self, code):
        """Runs a cell and returns all the text that it showed. It does little, to leave the CPU to the contenders."""
        shown = []

        def take(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain", ""))

        reply = self.client.execute_interactive(code, output_hook=take, allow_stdin=False, timeout=900)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])[-3000:]
        return "".join(shown)

    def value(self, expression):
        return ast.literal_eval(self.patiently(f"print(repr({expression}))"))

    def time(self, statement, repeats, shows=None, before="pass"):
        """The median time of a statement, on the kernel's clock, until its output has left the kernel.

        `shows` is a text and how often each run must show it.
        """
        code = (
            f"import sys, time\ntimes = []\nfor _ in range({repeats}):\n    {before}\n"
            f"    start = time.perf_counter()\n    {statement}\n    sys.stdout.flush()\n"
            "    times.append(time.perf_counter() - start)"
        )
        shown = self.patiently(code)
        assert shows is None or shown.count(shows[0]) >= shows[1] * repeats, shown[-3000:]
        return statistics.median(self.value("times"))

    def time_px(self, code, repeats, shows=None):
        return self.time(f"get_ipython().run_cell_magic('px', '', {code!r})", repeats, shows)

    def ipyparallel_client_figures(self):
        """With `rc` connected."""
        executes = []
        for view in VIEWS:
            self.patiently(f"view = {view}; view.execute('pass', block=True);")
            executes.append(self.time("view.execute('pass', block=True)", 15))
        self.patiently("view = rc.load_balanced_view(); rc[:].apply_sync(abs, -1);")
        tasks = f"assert sum(r.get() for r in [view.apply_async(abs, -1) for _ in range({TASKS})]) == {TASKS}"
        return {"execute": min(executes), "task": self.time(tasks, 3) / TASKS}


def make_array(notebook, size):
    notebook.patiently(f"import numpy; array = numpy.random.default_rng(0).random({size // 8})")


def ipyparallel(user, hosts):
    with Notebook(user) as notebook:
        notebook.patiently(
            f"import ipyparallel as ipp, traitlets.config; cluster = ipp.Cluster(n={hosts}, log_level=40, "
            f"engine_timeout=600, config=traitlets.config.Config({IPYPARALLEL_PATIENCE}))"
        )
        try:
            start = f"cluster.start_cluster_sync(); rc = cluster.connect_client_sync(); rc.wait_for_engines({hosts}, "
            start += "timeout=600, interactive=False); rc[:].activate(); get_ipython().run_cell_magic('px', '', 'pass')"
            figures = {"start": notebook.time(start, 1)}
            engines = meters.family(notebook.value("[one.pid for one in cluster.engine_set.launchers.values()]"))
            figures["host memory"] = meters.pss(engines) / hosts
            figures["controller memory"] = meters.pss(meters.family([notebook.value("cluster.controller.pid")]))
            make_array(notebook, PUSH_BYTES)
            for view in VIEWS:
                notebook.patiently(f"view = {view}; view.block = True; view.activate(); view.execute('import numpy');")
                of_view = {
                    "empty": notebook.time_px("pass", 15),
                    "push": notebook.time("view.push({'array': array})", 3, before="view.execute('array = None')"),
                }
                # A coalescing view shows no output.
                if "coalescing" not in view:
                    of_view["print"] = notebook.time_px("print('hello')", 15, ("hello", hosts))
                    # Its magic returns before it has shown the last lines, so it can't be used here.
                    for name, code, last in (
                        ("flood", flood(FLOOD_LINES), "line 499"),
                        ("differing", DIFFERING, "the end"),
                    ):
                        run = f"result = view.execute({code!r}, silent=False, block=False); result.get(); "
                        run += "result.wait_for_output(); result.display_outputs()"
                        of_view[name] = notebook.time(run, 1, (last, hosts))
                figures |= {name: min(figure, figures.get(name, figure)) for name, figure in of_view.items()}
            return figures | notebook.ipyparallel_client_figures()
        finally:
            notebook.patiently("cluster.stop_cluster_sync()")


def monarch(user, hosts):
    with Notebook(user) as notebook:
        here = str(Path(__file__).parent)
        notebook.patiently(
            f"import os, sys; sys.path.append({here!r}); os.environ['PYTHONPATH'] = {here!r}\n"
            "import monarch.actor; from monarch_shell import Shell, be_patient, px; be_patient()"
        )
        kernel = notebook.value("os.getpid()")
        try:
            start = f"procs = monarch.actor.this_host().spawn_procs(per_host={{'procs': {hosts}}}); "
            figures = {"start": notebook.time(start + "shells = procs.spawn('shells', Shell); px(shells, 'pass')", 1)}
            figures["host memory"] = meters.pss(meters.family([kernel]) - {kernel}) / hosts
            figures["empty"] = notebook.time("px(shells, 'pass')", 100)
            figures["print"] = notebook.time("px(shells, 'print(\"hello\")')", 100, ("hello", hosts))
            make_array(notebook, PUSH_BYTES)
            push = "shells.push.call({'array': array}).get()"
            return figures | {"push": notebook.time(push, 3, before="px(shells, 'import numpy; array = None')")}
        finally:
            meters.kill(meters.family([kernel]) - {kernel})


def ours(user, hosts):
    """The figures that ipyparallel has too, and those that it has not."""
    everyone = f"[0-{hosts - 1}]"
    with Notebook(user) as notebook:
        notebook.patiently("import subprocess, tpukernel")
        up = f"tpukernel up --local --no-notebook --hosts {hosts}"
        start = f"subprocess.run({up.split()}, check=True, capture_output=True); "
        start += "tpukernel.connect().activate(); get_ipython().run_cell_magic('px', '', 'pass')"
        stop = "subprocess.run('tpukernel down --yes'.split(), capture_output=True)"
        figures = {"start": notebook.time(start, 3, before=stop)}
        status = user.status()
        controller, engines = [status["controller_pid"]], [host["engine_pid"] for host in status["hosts"]]
        figures["host memory"] = meters.pss(meters.family(engines)) / hosts
        figures["controller memory"] = meters.pss(controller)

        everything = meters.family(controller + engines)
        before = meters.cpu_seconds(everything)
        time.sleep(10)
        figures["idle"] = (meters.cpu_seconds(everything) - before) / 10

        def time_flood(lines):
            return notebook.time_px(flood(lines), 5, (f"{everyone} line {lines - 1}", 1))

        def time_push(size):
            make_array(notebook, size)
            seconds = notebook.time("%pxpush array", 5, before="%px array = None")
            notebook.patiently(
                f"%px assert array.nbytes == {size} and array[-1] == {notebook.value('float(array[-1])')}"
            )
            return seconds

        def with_peak(measure, size):
            meters.reset_peak(controller + engines)
            return measure(size), meters.peak(controller + engines)

        figures["empty"] = notebook.time_px("pass", 100)
        figures["print"] = notebook.time_px("print('hello')", 100, (f"{everyone} hello", 1))
        figures["flood"], flood_memory = with_peak(time_flood, FLOOD_LINES)
        figures["differing"] = notebook.time_px(DIFFERING, 3, ("the end", 1))
        notebook.patiently("%px import numpy")
        figures["push"], push_memory = with_peak(time_push, PUSH_BYTES)

        notebook.patiently(f"import ipyparallel as ipp; rc = ipp.Client({status['connection_file']!r})")
        figures |= notebook.ipyparallel_client_figures()
        notebook.patiently("rc.close()")

        seconds, memory = with_peak(time_flood, 10 * FLOOD_LINES)
        figures["flood growth"] = (seconds / figures["flood"], memory / flood_memory)
        if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") > 15 * PUSH_BYTES * hosts:
            seconds, memory = with_peak(time_push, 10 * PUSH_BYTES)
            figures["push growth"] = (seconds / figures["push"], memory / push_memory)
        user("down", "--yes")

        user.up(4)
        notebook.patiently("tpukernel.connect().activate()")
        join = "%px import jax; jax.distributed.initialize(); jax.device_count();"
        figures["restart"] = notebook.time("%pxrestart", 5, before=join)
        user("down", "--yes")
        return figures
