"""Where IPython keeps old results and the last traceback alive, after the user has deleted their own names."""

from __future__ import annotations

import builtins
import sys
from typing import Any

from .probes import probe, require

UNDERSCORES = ("_", "__", "___")
LAST_ERROR = ("last_type", "last_value", "last_traceback", "last_exc")


class History:
    def __init__(self, shell: Any) -> None:
        self._shell = shell

    def results(self) -> dict[str, Any]:
        """By the name that the user would type."""
        shell, numbered = self._shell, self._shell.history_manager.output_hist
        results = {f"Out[{number}]": result for number, result in numbered.items()}
        return results | {name: shell.user_ns[name] for name in UNDERSCORES if name in shell.user_ns}

    def names(self) -> set[str]:
        """Those in the namespace that lead to them."""
        return {"Out", "_oh", *UNDERSCORES, *(f"_{number}" for number in self._shell.history_manager.output_hist)}

    def errors(self) -> list[Any]:
        shell, outcome = self._shell, self._shell.last_execution_result
        kept = [getattr(shell.InteractiveTB, "tb", None), outcome and outcome.error_in_exec]
        return [each for each in (*kept, *(getattr(sys, name, None) for name in LAST_ERROR)) if each is not None]

    def forget_result(self, result: object) -> None:
        shell, names = self._shell, self.names()
        for namespace in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook), vars(builtins)):
            for name in [name for name in names if name in namespace and namespace[name] is result]:
                if name in UNDERSCORES:
                    namespace[name] = ""  # As at the start. IPython updates them only while its copies are the same.
                else:
                    del namespace[name]
        numbered = shell.history_manager.output_hist
        for number in [number for number, each in numbered.items() if each is result]:
            del numbered[number]
        if shell.last_execution_result and shell.last_execution_result.result is result:
            shell.last_execution_result.result = None

    def forget_errors(self) -> None:
        self._shell.InteractiveTB.tb = None
        if self._shell.last_execution_result:
            self._shell.last_execution_result.error_in_exec = None
        for name in LAST_ERROR:
            vars(sys).pop(name, None)


@probe("IPython", "`%pxmem` can't name or free what `Out` and the last traceback hold")
def history() -> History:
    shell = sys.modules["IPython"].get_ipython()
    require(shell, "last_execution_result", "user_ns_hidden", "InteractiveTB")
    require(shell.history_manager, "output_hist")
    require(shell.displayhook, *UNDERSCORES)
    return History(shell)
