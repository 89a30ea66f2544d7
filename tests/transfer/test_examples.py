"""The example notebooks, executed as `make demo` executes the quickstart."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_kernel import ANSI

EXAMPLES = Path(__file__).parents[2] / "examples"


def execute(user, name):
    """What the notebook's cells show, without their code."""
    assert not any(cell.get("outputs") for cell in json.loads((EXAMPLES / name).read_bytes())["cells"])
    command = [sys.executable, EXAMPLES / "execute.py", EXAMPLES / name]
    done = subprocess.run(command, env=user.env, cwd=user.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    shown = re.sub(r"(?m)^>( .*)?\n", "", ANSI.sub("", done.stdout))
    print(shown)
    return shown


@pytest.mark.timeout(600)
def test_the_transformer_learns_and_resumes_where_it_was(user):
    shown = execute(user, "transformer.ipynb")
    assert "[0-3] 16 chips; each holds (16, 32) of a (64, 128) matrix" in shown
    steps, losses = zip(*re.findall(r"\[0-3\] step +(\d+) +loss (\S+)", shown), strict=True)
    assert steps == ("2", "4", "6", "8", "10", "12", "12")
    assert float(losses[-1]) < 0.85 * float(losses[0]) and losses[-1] == losses[-2]
    assert "saved step 10, with the whole (64, 128) matrix" in shown
    assert "the 2 resumed steps match" in shown


def test_the_hang_is_found_and_fixed(user):
    hanging, _, fixed = execute(user, "hang.ipynb").partition("[0-3] shares of 3 to 4 records")
    assert "... and then nothing" in hanging and "step 4" not in hanging
    assert re.search(r"\[3\].*next_batch.*\[0-2\].*process_allgather", hanging, re.DOTALL)
    assert "[0-3] step 3 of 3: mean 9.5" in fixed and "[0-3] finished" in fixed


def test_training_survives_a_killed_host(user):
    shown = execute(user, "preemption.ipynb")
    assert "was cut short" in shown and "[0-3] bit for bit: True" in shown


def test_a_nan_a_leak_and_a_straggler_are_found(user):
    shown = execute(user, "looking-inside.ipynb")
    assert "`loss` was first not finite at step 12" in shown
    assert "40 NaN and 0 infinite, on rank 2. The first is at [640, 100]." in shown
    assert re.search(r"\nhistory \(also features\) +16 +16 MiB", shown) and "Freed 4 MiB." in shown
    assert "The others wait for rank 1:" in shown
