"""IPython's shell, which holds the variables and runs the cells."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from IPython.core.autocall import ExitAutocall
from IPython.core.error import UsageError
from traitlets.config import Config

from .. import tracebacks
from ..compat import ipython_errors
from ..compat.ipython_interrupts import InterruptSafeShell
from ..compat.ipython_shortcuts import leave_plain_python_alone, untrack_private_state
from ..frameworks import array_text
from ..import_hooks import after_import
from ..interrupts import interrupts
from ..output import streams
from ..tracebacks import Failure
from . import libraries
from .compiler import Compiler
from .displays import Publisher, Results, page
from .dormant_loop import loop
from .notebook_look import Look


class _Exit(ExitAutocall):
    """IPython's `exit` takes no status, which scripts give."""

    def __call__(self, code: object = None) -> None:
        raise SystemExit if code is None else SystemExit(code)


def _input(prompt: object = "", /) -> str:
    """Read a line from the notebook's input box."""
    from .prompts import ask

    return ask(prompt)


def _getpass(prompt: str = "Password: ", stream: object = None, **ignored: object) -> str:
    """Read a password from the notebook's input box."""
    from .prompts import ask

    return ask(prompt, password=True)


def _breakpoint(*, header: str | None = None, **ignored: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        from .prompts import stop_at

        stop_at(sys._getframe(1), header)


class Shell(InterruptSafeShell, ipython_errors.TracebackShell):
    # The traceback that IPython showed last. It is the job's error if the job fails, and plain output if not.
    _shown: Failure | None = None
    # The first error that `%run` or `%%capture` showed and did not raise.
    swallowed: BaseException | None = None
    event_loop = loop
    look: Look
    compile: Compiler

    @classmethod
    def start(cls) -> Shell:
        config = Config()
        config.HistoryManager.enabled = False
        config.InteractiveShell.colors = "neutral"
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        parts = {"displayhook_class": Results, "display_pub_class": Publisher, "exiter": _Exit()}
        shell: Shell = cls.instance(config=config, compiler_class=Compiler, **parts)
        shell.look = Look(shell)
        ipython_errors.run_probes()
        leave_plain_python_alone()
        untrack_private_state()
        shell.loop_runner = loop
        loop.install()
        builtins.input, sys.breakpointhook = _input, _breakpoint
        after_import("getpass", lambda module: setattr(module, "getpass", _getpass))
        shell.set_hook("show_in_pager", page)
        libraries.install()
        after_import("jax", array_text.install)
        shell._never_hang_on_arrays()
        return shell

    def _never_hang_on_arrays(self) -> None:
        formatter: Any = self.display_formatter
        inspector: Any = self.inspector
        formatter.format = array_text.when_ready(formatter.format)
        inspector.pinfo = array_text.without_waiting(inspector.pinfo)

    def system(self, cmd: str) -> None:
        from ..commands.shell_escape import system

        code = self.user_ns["_exit_code"] = system(self.var_expand(cmd, depth=1))
        if code != 0 and getattr(self, "system_raise_on_error", False):
            raise import_module("subprocess").CalledProcessError(code, cmd)

    def init_completer(self) -> None:
        """Most hosts are never asked to complete anything."""

    @functools.cached_property
    def Completer(self) -> Any:  # type: ignore[override]
        super().init_completer()
        return vars(self)["Completer"]

    def init_user_ns(self) -> None:
        super().init_user_ns()
        # IPython's refuses descriptors 1 and 2. Closing those does no lasting harm here.
        self.user_ns.pop("open", None)

    def init_virtualenv(self) -> None:
        """The Python that the user chose is the environment, whatever VIRTUAL_ENV says."""

    def enable_gui(self, gui: str | None = None) -> None:
        if gui not in (None, "inline"):
            raise UsageError(f"a host has no screen for `{gui}`; use `%matplotlib inline`")

    def ask_exit(self) -> None:
        raise SystemExit

    def should_run_async(self, raw_cell: str, **known: Any) -> bool:
        might_await = "await" in raw_cell or "async" in raw_cell
        return might_await and bool(super().should_run_async(raw_cell, **known))

    @array_text.without_waiting
    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        error = (exc_tuple or sys.exc_info())[1]
        show = functools.partial(super().showtraceback, exc_tuple, *args, **kwargs)
        if error is None:
            return show()
        if tracebacks.is_our_message(error):
            return self._show_error(error, show)
        count, text = interrupts.count, "<interrupted while its message was being made>"

        def show_error() -> None:
            nonlocal text
            text = tracebacks.message(error)
            self._show_error(error, show)

        try:
            interrupts.let_through(show_error)
            if interrupts.count == count:  # IPython swallows one.
                return
        except KeyboardInterrupt:
            pass
        self._hold(error, tracebacks.describe_from_outside(error, text))
        if interrupts.armed and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt from None

    def _show_error(self, error: BaseException, show_with_ipython: Callable[[], None]) -> None:
        if type(error).__name__ == "BdbQuit":
            return self.take_traceback(error, ["BdbQuit: the debugger ended the cell"])
        related = tracebacks.chain(error)
        for each in related:
            tracebacks.hide_our_frames(each)
            # IPython would swallow the interrupt of a `__str__` that hangs, and call it again.
            tracebacks.message(each)
        self.print_shown()
        if any(isinstance(each, tracebacks.GROUP) for each in related):  # IPython would print it past us.
            sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
            return self.take_traceback(error, None)
        try:
            show_with_ipython()
        except (Exception, SystemExit):  # Python's own way needs no free file, and takes any exception.
            self.take_traceback(error, None)
        if self._shown is None:  # IPython failed, and has printed the traceback in Python's way.
            self.take_traceback(error, [])

    def take_traceback(self, error: BaseException, lines: object) -> None:
        self.print_shown()
        if not (isinstance(lines, list | tuple) and all(isinstance(line, str) for line in lines)):
            lines = [lines] if isinstance(lines, str) else tracebacks.as_python_prints(error)
        failure = tracebacks.describe(error, list(lines))
        if "jax" in sys.modules or "torch_xla" in sys.modules:
            from ..frameworks.error_hints import hints

            failure["traceback"] += hints(self, error, failure["evalue"])
        self._hold(error, failure)

    def _hold(self, error: BaseException, failure: Failure) -> None:
        self._shown = failure
        if self.swallowed is None and ipython_errors.is_in_a_magic_that_swallows_errors():
            self.swallowed = error

    def show_usage_error(self, exc: BaseException) -> None:
        if "%px" in str(exc) and "not found" in str(exc):
            exc.args = (f"{exc} The notebook runs that magic, not the hosts: put it at the top of its own cell.",)
        self.take_traceback(exc, [])

    def print_shown(self) -> None:
        shown, self._shown = self._shown, None
        if shown is not None:
            print("\n".join(shown["traceback"]), file=streams.usable_stderr())

    def take_failure(self, error: BaseException) -> Failure:
        """The failure of a job that ended with `error`."""
        if self._shown is None or self._shown["ename"] != type(error).__name__:
            self.print_shown()
            traceback = error.__traceback__
            while traceback is not None and tracebacks.is_ours(traceback):
                traceback = traceback.tb_next
            self.showtraceback((type(error), error.with_traceback(traceback), traceback), tb_offset=0)
        shown, self._shown = self._shown, None
        return shown or tracebacks.describe_from_outside(error, "")

    def run_or_raise(self, code: str, *, silent: bool = False) -> None:
        """Runs a cell. If it raises, IPython has already shown the traceback."""
        self.compile.whole_cell = code
        result = self.run_cell(code, store_history=not silent, silent=silent)
        for error in (result.error_before_exec, result.error_in_exec):
            if error is not None:
                raise Failed(error)


class Failed(Exception):
    """Carries a job's error past our own frames, leaving its traceback as it was."""

    def __init__(self, error: BaseException) -> None:
        self.error = error
