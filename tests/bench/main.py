"""`make bench`: tpukernel, ipyparallel and the floor, side by side in one run. A missed target makes it fail."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import contenders
import floor
import folding
import guard
import looking
import saving
import scale
from local_slice import User
from meters import MB

# Work with no fixed cost takes ten times as long, give or take the noise.
ABOUT_TEN = 12

missed = []


def seconds(value):
    return f"{value:.1f} s" if value >= 1 else f"{value * 1000:.0f} ms" if value >= 0.01 else f"{value * 1000:.1f} ms"


def megabytes(value):
    return f"{value / MB:.0f} MB"


# Less is better in every figure. The last column is how many times less than ipyparallel's ours is to be.
ROWS = [
    ("empty", "Empty `%%px` cell", seconds, 8),
    ("print", "One `print` on each host, shown", seconds, 8),
    ("flood", "500 flushed lines from each host", seconds, 25),
    ("push", "Push a 16 MB array to all", seconds, 4),
    ("start", "From start to the first cell", seconds, 6),
    ("host memory", "Memory per host, engine and worker (PSS)", megabytes, 2.5),
    ("controller memory", "Controller memory (PSS) after all of the above", megabytes, 4),
    ("execute", "ipyparallel's client: empty `execute`", seconds, 2.5),
    ("task", "ipyparallel's client: load-balanced tasks", lambda each: f"{1 / each:,.0f} a second", 3),
]


def verdict(target, holds):
    if not holds:
        missed.append(target)
    return target if holds else f"{target}, MISSED"


def table(heading, rows):
    print(
        "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows]), end="\n\n", flush=True
    )


def compare(hosts, ours, ipyparallel, least):
    rows = []
    for name, work, show, target in ROWS:
        cells = [show(figures[name]) if name in figures else "" for figures in (ours, ipyparallel, least)]
        ratio = ipyparallel[name] / ours[name] if ipyparallel else None
        rows.append([work, *cells, *([f"{ratio:.1f}x", verdict(f"{target}x", ratio >= target)] if ratio else ["", ""])])
    table([f"Work, {hosts} hosts", "tpukernel", "ipyparallel", "Floor", "Ratio", "Target"], rows)


def alone(ours):
    rows = [
        ["CPU of the idle slice", f"{ours['idle']:.1%} of a core", verdict("under 2%", ours["idle"] < 0.02)],
        ["`%pxrestart`, 4 hosts with JAX", seconds(ours["restart"]), verdict("under 2 s", ours["restart"] < 2)],
    ]
    for name in ("flood", "push"):
        growth = ours.get(f"{name} growth")
        figure = "{:.1f}x the time, {:.1f}x the memory".format(*growth) if growth else "not run: too little memory"
        rows.append([f"A {name} ten times the size", figure, verdict("at most 10x", growth and max(growth) <= 10)])
    table(["Work", "tpukernel", "Target"], rows)


def at_scale(user):
    program, rows = scale.build_engines(), []
    for hosts in (64, 256, 1024, 2048):
        registered, cell, cpu, memory, pss = scale.measure(user, program, hosts)
        figures = [f"{hosts:,}", seconds(registered), seconds(cell), f"{cpu * 1e6:.0f} µs", f"{memory / 1000:.0f} KB"]
        rows.append([*figures, megabytes(pss), verdict("under 100 µs and 200 KB", cpu < 100e-6 and memory < 200e3)])
    heading = ["Engines with no Python", "All registered", "One cell", "Controller CPU per cell and host"]
    table([*heading, "Its own memory per host", "Its PSS", "Target"], rows)


def floods(hosts, figures):
    names = {
        "lines": f"940 lines with differing numbers from each of {hosts} hosts, in 8 s",
        "displays": "100 tables from each of 6 hosts",
        "all hosts' displays": f"10 tables from each of {hosts} hosts",
    }
    rows = []
    for name, ((small_cpu, _, small_messages), (cpu, wait, messages)) in figures.items():
        growth = cpu / small_cpu, messages / small_messages
        holds = cpu < 1 and wait < 0.2 and growth[0] < ABOUT_TEN and (name == "lines" or growth[1] <= 10)
        shown = [seconds(cpu), seconds(wait), f"{messages:,}", "{:.1f}x the CPU, {:.1f}x the messages".format(*growth)]
        rows.append([names[name], *shown, verdict("under 1 s and 0.2 s; about 10x", holds)])
    heading = ["Flood, four notebooks", "Controller CPU", "`status` waits behind", "Messages", "Against a tenth of it"]
    table([*heading, "Target"], rows)


def guards_cost(cost):
    launch = f"{cost['launch'] * 1e6:.1f} µs, on top of {cost['unwatched launch'] * 1e6:.1f} µs"
    rows = [
        ["A launch", launch, verdict("under 5 µs", cost["launch"] < 5e-6)],
        [
            "A launch with a host value",
            f"{cost['host value'] * 1e6:.1f} µs",
            verdict("under 40 µs", cost["host value"] < 40e-6),
        ],
        ["A 1 ms step, with the reporting", f"{cost['step']:.2%}", verdict("under 1%", cost["step"] < 0.01)],
        [
            "JAX's fast path",
            "kept" if cost["keeps the fast path"] else "lost",
            verdict("kept", cost["keeps the fast path"]),
        ],
        [
            "Memory over a million launches",
            f"{cost['growth'] / MB:+.1f} MB",
            verdict("under 2 MB", cost["growth"] < 2 * MB),
        ],
        [
            "From a differing launch to the cell's end",
            seconds(cost["caught"]),
            verdict("under 2 s", cost["caught"] < 2),
        ],
    ]
    table(["Work", "What the guard adds", "Target"], rows)


def saves(cost):
    allowed, share = cost["restart"] + 2 * cost["plain"], saving.BYTES / saving.HOSTS
    plain = f"a restart with JAX's start and twice a plain write and read, {seconds(allowed)}"
    growth = "{:.1f}x and {:.1f}x the time".format(*cost["growth"])
    rows = [
        ["`%pxrestart --keep`", seconds(cost["keep"]), verdict(plain, cost["keep"] <= allowed)],
        [
            "`%pxsave`",
            seconds(cost["save"]),
            verdict(f"Orbax's {seconds(cost['orbax'])}", cost["save"] <= cost["orbax"]),
        ],
        ["Its extra memory per host", megabytes(cost["memory"]), verdict(megabytes(share), cost["memory"] < share)],
        ["Ten times the bytes, and the leaves", growth, verdict("about 10x", max(cost["growth"]) < ABOUT_TEN)],
    ]
    table(["1 GB in 100 leaves, on four hosts", "Takes", "Target: at most"], rows)


def looks(cost):
    (whole, _), (sharded, _), (shown, showing) = cost["whole push"], cost["sharded push"], cost["show"]
    pushed = f"{sharded / looking.PUSHED:.2f}x the array, against {whole / looking.PUSHED:.2f}x without it"
    step = f"{cost['plot'] * 1e6:.1f} µs, or {cost['plot'] / 1e-3:.2%}"
    rows = [
        ["`%pxpush --sharding` of 128 MB moves", pushed, verdict("under 1.1x", sharded < 1.1 * looking.PUSHED)],
        ["`%pxshow` of 1 GB moves", f"{shown / MB:.2f} MB, in {seconds(showing)}", verdict("under 1 MB", shown < MB)],
        ["`--plot` of an array and a float adds to a 1 ms step", step, verdict("under 1%", cost["plot"] < 1e-5)],
    ]
    table(["Work, on four hosts", "Figure", "Target"], rows)


def main():
    parts = ["ours", "ipyparallel", "floor", "scale", "folding", "guard", "saving", "looking"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=64)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    os.environ.update(GCE_METADATA_HOST="127.0.0.1:9", GCE_METADATA_IP="127.0.0.1:9")

    with tempfile.TemporaryDirectory() as folder, User(Path(folder)) as user:

        def part(name, measure):
            if name not in args.only:
                return {}
            print(f"measuring: {name}", file=sys.stderr, flush=True)
            return measure() or {}

        least = part("floor", lambda: floor.measure(args.hosts, contenders.PUSH_BYTES, user.env))
        if ours := part("ours", lambda: contenders.ours(user, args.hosts)):
            compare(args.hosts, ours, part("ipyparallel", lambda: contenders.ipyparallel(user, args.hosts)), least)
            alone(ours)
        part("scale", lambda: at_scale(user))
        part("folding", lambda: floods(args.hosts, folding.measure(user, args.hosts)))
        part("guard", lambda: guards_cost(guard.measure(user)))
        part("saving", lambda: saves(saving.measure(user)))
        part("looking", lambda: looks(looking.measure(user)))
    sys.exit(1 if missed else 0)


main()
