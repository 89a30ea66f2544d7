"""Monarch as a notebook user would set it up: an IPython shell in an actor on each host."""

import contextlib
import io
import sys

import monarch
from monarch.actor import Actor, endpoint

TIMEOUTS = """message_delivery_timeout host_spawn_ready_timeout mesh_attach_config_timeout mesh_proc_spawn_max_idle
actor_spawn_max_idle get_actor_state_max_idle get_proc_state_max_idle supervision_watchdog_timeout
mesh_orphan_timeout"""


def be_patient():
    """With its own timeouts, it gives hosts up while a slow machine starts them, or a push fills a slow link."""
    monarch.configure(**dict.fromkeys(TIMEOUTS.split(), "10m"))


class Shell(Actor):
    def __init__(self):
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        self.shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))

    @endpoint
    def run(self, code):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            self.shell.run_cell(code, store_history=True).raise_error()
        return output.getvalue()

    @endpoint
    def push(self, values):
        self.shell.push(values)


def px(shells, code):
    """The output comes when the cell has ended, which is less than the others do."""
    sys.stdout.write("".join(output for _, output in shells.run.call(code).get().items()))
