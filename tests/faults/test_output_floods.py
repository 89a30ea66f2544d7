"""Far more output than anyone can read."""

import re

import psutil
from front_ends import Magics, Terminal, last_cell, lines_of
from local_slice import wait_for
from process_faults import controller_pid, frozen, host, kill_controller

LINES = 100_000
FLOOD = f"for line in range({LINES}): print(f'rank {{rank}} line {{line}}')"


def written(rank):
    return [f"rank {rank} line {line}" for line in range(LINES)]


def test_the_notebook_shows_a_head_and_a_tail_and_the_log_has_all(four, notebook):
    magics = Magics(notebook)
    text, cell = magics.run(FLOOD), last_cell(four)
    for rank in range(4):
        lines = lines_of(rank, text)
        (gap,) = [at for at, line in enumerate(lines) if "not shown" in line]
        hidden = int(re.search(r"([\d,]+) lines", lines[gap])[1].replace(",", ""))
        assert "%pxlog" in lines[gap] and 0 < gap < len(lines) - 1 < 2000
        assert lines[:gap] + lines[gap + 1 :] == written(rank)[:gap] + written(rank)[gap + hidden :]
    assert Terminal(four).log(3, cell).splitlines() == written(3)
    assert magics.log(1, cell).splitlines() == written(1)


def test_a_pipe_gets_all_of_it_and_memory_stays_flat_though_its_reader_sleeps(four, terminal, gate):
    ours = [psutil.Process(pid) for pid in (controller_pid(four), host(four, 0)["engine_pid"])]
    terminal.run("for line in range(2000): print(line, 'x' * 1000)", targets="0")
    before = [process.memory_info().rss for process in ours]
    cell = terminal.start(
        f"print('started')\n{gate.wait}for line in range(20_000): print(line, 'x' * 5000)", targets="0"
    )
    cell.wait_for("started")
    with frozen(cell.process.pid):
        gate.open()
        four.wait_for_states(*["idle"] * 4)
        # Of 100 MB, a client may be behind by 16 and an engine by 32.
        controller, engine = (process.memory_info().rss - old for process, old in zip(ours, before, strict=True))
        assert controller < 50e6 and engine < 50e6
    assert lines_of(0, cell.ends(ok=True))[1:] == [f"{line} {'x' * 5000}" for line in range(20_000)]


def test_the_log_keeps_to_its_size_says_so_and_still_knows_the_running_cell(user, gate):
    user.env["TPUKERNEL_LOG_MIB"] = "4"
    user.up(1)
    terminal = Terminal(user)
    cell = terminal.start(f"for line in range(6000): print(line, 'x' * 1000)\n{gate.wait}print('the end')")
    cell.wait_for("5999 x")
    assert sum(file.stat().st_size for file in user.home.glob("slices/*/state/cells/*")) <= 4 << 20
    first, *rest = terminal.log(0, 1).splitlines()
    assert "the start of this cell's output has left the log" in first
    assert rest[-1].startswith("5999 x") and len(rest) > 3000

    kill_controller(user)
    user.up(1)
    wait_for(lambda: user.states() == ["busy"])
    gate.open()
    assert cell.ends(ok=True).endswith("[0] the end\n")
