"""Runs the installed ipyparallel's own tests, unmodified, with tpukernel as the controller, the engines or both."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "support"))

from local_slice import User  # noqa: E402

# Which halves are ours.
PAIRINGS = {"both": ("controller", "engine"), "controller": ("controller",), "engines": ("engine",)}

# How many tests of each module pass on ipyparallel's own cluster. The rest skip themselves there too, or are marked
# as failing. None is left out for tpukernel. The slowest module comes first.
MODULES = {
    "view_broadcast": 67,
    "magics": 23,
    "asyncresult": 41,
    "client": 45,
    "lbview": 19,
    "view": 68,
    "dependency": 5,
    "label": 4,
    "executor": 5,
    "joblib": 3,
    "remotefunction": 3,
}

# With one half that is ipyparallel's: a test of each channel, of each kind of output and of an engine's death.
SAMPLE = {
    "view": [
        f"TestView::test_{name}"
        for name in (
            *("scatter_gather_numpy", "push_pull_recarray", "execute_reply_rich", "execute_raises", "data_pub"),
            *("apply_displaypub", "abort", "z_crash_mux"),
        )
    ],
    "view_broadcast": [f"TestBroadcastViewCoalescing::test_{name}" for name in ("map", "push_pull", "execute_result")],
    "lbview": [f"TestLoadBalancedView::test_{name}" for name in ("map", "after", "follow", "impossible_dependency")],
}

# These race a stopwatch: they sleep for a fixed time and expect a state, or allow a step little more than it takes. On
# a busy machine they fail on any cluster, so they run again, alone. Any other failure counts at once.
VIEW_RACES = (
    "abort abort_all get_result execute_raises remoteerror_render_exception compositeerror_render_exception magic_pylab"
)
RACES = {
    "asyncresult": "get_before_done getattr getitem single_result abort wall_time_single wall_time_multi "
    "serial_time_single serial_time_multi elapsed_single elapsed_multi hubresult_timestamps await_data wait_for_send "
    "wait_first_exception map_wait_first_exception wait_interactive_first_exception progress",
    "client": "outstanding get_result get_execute_result db_query_dt db_query_get_result hub_history resubmit "
    "resubmit_header resubmit_aborted resubmit_inflight purge_local_results_outstanding "
    "purge_all_local_results_outstanding signal_engines ids lazy_all_targets wait_for_engines",
    "lbview": "map_unordered imap_max_outstanding imap_infinite imap_unordered abort retries short_timeout",
    "magics": "cellpx_error_stream autopx_blocking autopx_nonblocking",
    "view": VIEW_RACES,
    "view_broadcast": VIEW_RACES,
}
RETRIES = 2


def races_a_stopwatch(module, test):
    return test.rpartition("::")[2].removeprefix("test_").partition("[")[0] in RACES.get(module, "").split()


def run_tests(pairing, module, tests=("",)):
    """Gives the number that passed, the names of those that failed, and pytest's output."""
    with tempfile.TemporaryDirectory() as folder, User(Path(folder)) as user:
        env = {**user.env, "PYTHONPATH": str(HERE), "TMPDIR": folder}
        env |= {f"TEST_{half.upper()}_CMD": shlex.join([user.binary, half]) for half in PAIRINGS[pairing]}
        names = [f"ipyparallel.tests.test_{module}" + (f"::{test}" if test else "") for test in tests]
        report, log = Path(folder, "report.xml"), Path(folder, "log")
        options = ["-q", "-c", os.devnull, "--rootdir", folder, "-p", "foreign_cluster", "-p", "no:cacheprovider"]
        options += ["--timeout=300", "--timeout-method=thread", "--disable-warnings", f"--junit-xml={report}"]
        with log.open("w") as output:
            command = [sys.executable, "-m", "pytest", *options, "--pyargs", *names]
            subprocess.run(command, env=env, cwd=user.folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        passed, failed = set(), set()
        for case in cases:
            owner = case.get("classname").rpartition(".")[2]
            name = f"{owner}::{case.get('name')}" if owner.startswith("Test") else case.get("name")
            marks = {child.tag for child in case}
            if marks & {"failure", "error"}:
                failed.add(name)
            elif not marks & {"skipped", "properties"}:
                passed.add(name)
        return len(passed - failed), sorted(failed) if cases else list(tests), log.read_text(errors="replace")


def first_try(job):
    pairing, module, tests, _ = job
    start = time.monotonic()
    passed, failed, output = run_tests(pairing, module, tests)
    print(f"{pairing:10} {module:15} {passed:3} passed {len(failed):3} failed {time.monotonic() - start:4.0f} s")
    return passed, failed, output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", nargs="*", choices=PAIRINGS, default=list(PAIRINGS), help="run every test on these")
    parser.add_argument("--sample", nargs="*", choices=PAIRINGS, default=[], help="and a sample on these")
    parser.add_argument("--modules", nargs="*", choices=MODULES, default=list(MODULES))
    parser.add_argument("--jobs", type=int, default=3, help="clusters at once; the tests mostly sleep")
    parser.add_argument("--retries", type=int, default=RETRIES, help="for the tests that race a stopwatch")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    jobs = [(pairing, module, ("",), MODULES[module]) for pairing in args.whole for module in args.modules]
    jobs += [(pairing, module, tests, len(tests)) for pairing in args.sample for module, tests in SAMPLE.items()]
    with ThreadPoolExecutor(args.jobs) as pool:
        outcomes = list(pool.map(first_try, jobs))

    totals, problems = {}, []
    for (pairing, module, _, expected), (passed, failed, output) in zip(jobs, outcomes, strict=True):
        for _ in range(args.retries):
            if failed and all(races_a_stopwatch(module, test) for test in failed):
                print(f"{pairing:10} {module:15} again: {' '.join(failed)}")
                more, failed, output = run_tests(pairing, module, failed)
                passed += more
        totals[pairing] = totals.get(pairing, 0) + passed
        if failed or passed < expected:
            print(output)
            problems.append(f"{pairing} {module}: {passed} of {expected} passed; failed: {' '.join(failed) or 'none'}")
    for pairing, passed in totals.items():
        print(f"{passed} passed with tpukernel's {' and '.join(PAIRINGS[pairing])}")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
