"""`make bench`: tpukernel and its peers, side by side in one run. A missed target makes it fail."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1] / "support"))

import baseline
import contenders
import folding
import guard
import links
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


# Less is better in every figure. Last come the targets: how many times less than a peer's ours is to be.
ROWS = [
    ("empty", "Empty `%%px` cell", seconds, {"ipyparallel": 6, "Monarch": 2.3}),
    ("print", "One `print` on each host, shown", seconds, {"ipyparallel": 6}),
    ("flood", "500 flushed lines from each host, the same", seconds, {}),
    ("differing", "500 flushed lines from each host, all different", seconds, {"ipyparallel": 25}),
    ("start", "From start to the first cell", seconds, {"ipyparallel": 7.5, "Monarch": 2.3}),
    ("host memory", "Memory per host (PSS)", megabytes, {"ipyparallel": 4, "Monarch": 3.8}),
    ("controller memory", "Controller memory (PSS) after the first cell", megabytes, {}),
    ("push", "Push a 16 MB array to all, over loopback", seconds, {}),
    ("execute", "ipyparallel's client: empty `execute`", seconds, {}),
    ("task", "ipyparallel's client: load-balanced tasks", lambda each: f"{1 / each:,.0f} a second", {}),
]


def verdict(target, holds):
    if not holds:
        missed.append(target)
    return target if holds else f"{target}, MISSED"


def table(heading, rows):
    print(
        "\n".join(f"| {' | '.join(row)} |" for row in [heading, ["---"] * len(heading), *rows]), end="\n\n", flush=True
    )


def compare(hosts, ours, peers, bare):
    rows = []
    for name, work, show, targets in ROWS:
        ratios = {peer: figures[name] / ours[name] for peer, figures in peers.items() if name in figures}
        cells = [f"{show(peers[peer][name])}, {ratios[peer]:.1f}x" if peer in ratios else "" for peer in peers]
        held = [verdict(f"{times}x", ratios[peer] >= times) for peer, times in targets.items() if peer in ratios]
        rows.append([work, show(ours[name]), *cells, show(bare[name]) if name in bare else "", "; ".join(held)])
    table([f"Work, {hosts} hosts", "tpukernel", *peers, "Bare shells", "Target"], rows)


def on_links(hosts, figures, trips, memory):
    one, everyone, _ = figures[links.PEER_HOSTS]
    ratio = one / figures["plain"]
    rows = [["To one host", f"{seconds(one)}, {ratio:.2f}x a plain TCP copy", verdict("1.15x", ratio <= 1.15)]]
    for count in links.PEER_HOSTS, hosts:
        alone, together, copies = figures[count]
        figure = f"{seconds(together)}, {together / alone:.2f}x one host; the controller sends {copies:.2f} copies"
        rows.append([f"To {count} hosts", figure, verdict("1.5x", together <= 1.5 * alone)])
    for peer in sorted(figures.keys() & {"ipyparallel", "Monarch"}):
        figure = f"{seconds(figures[peer])}, {figures[peer] / everyone:.1f}x ours"
        rows.append([f"{peer}, to {links.PEER_HOSTS} hosts", figure, verdict("behind", figures[peer] > everyone)])
    rows.append(["Controller memory during a 4 GB push", megabytes(memory), verdict("256 MB", memory < 256 * MB)])
    rows.append(
        [f"A cell on {hosts} hosts, from 100 ms away", f"{trips:.2f} round trips", verdict("1.3", trips < 1.35)]
    )
    table([f"A push of {megabytes(links.BYTES)} over {links.MEGABITS} Mbit/s links", "Takes", "Target"], rows)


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
    program, rows, least, sizes = scale.build_engines(), [], None, (64, 256, 1024, 2048)
    # In turns, so that the machine's changing pace touches all sizes alike.
    rounds = [{hosts: scale.measure(user, program, hosts) for hosts in sizes} for _ in range(5)]
    for hosts in sizes:
        registered, cell, cpu, memory, pss = map(median, zip(*(each[hosts] for each in rounds), strict=True))
        figures = [f"{hosts:,}", seconds(registered), seconds(cell), f"{cpu * 1e6:.0f} µs", f"{memory / 1000:.0f} KB"]
        least = least or cpu
        target = (
            f"{cpu / least:.2f}x the CPU at 64: {verdict('at most 1.15x', cpu <= 1.15 * least)}"
            if hosts == 2048
            else ""
        )
        rows.append([*figures, megabytes(pss), target])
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
        [
            "Compiling the step afterwards",
            seconds(cost["second compile"]),
            f"from the cache; it took {seconds(cost['first compile'])}",
        ],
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
    parts = ["ours", "ipyparallel", "monarch", "baseline", "links", "scale", "folding", "guard", "saving", "looking"]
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

        bare = part("baseline", lambda: baseline.measure(args.hosts, contenders.PUSH_BYTES, user.env))
        if ours := part("ours", lambda: contenders.ours(user, args.hosts)):
            peers = {
                "ipyparallel": part("ipyparallel", lambda: contenders.ipyparallel(user, args.hosts)),
                "Monarch": part("monarch", lambda: contenders.monarch(user, args.hosts)),
            }
            compare(args.hosts, ours, peers, bare)
            alone(ours)
        if pushes := part("links", lambda: links.pushes(user, args.hosts, "monarch" in args.only)):
            on_links(args.hosts, pushes, *links.from_afar(user, args.hosts))
        part("scale", lambda: at_scale(user))
        part("folding", lambda: floods(args.hosts, folding.measure(user, args.hosts)))
        part("guard", lambda: guards_cost(guard.measure(user)))
        part("saving", lambda: saves(saving.measure(user)))
        part("looking", lambda: looks(looking.measure(user)))
    sys.exit(1 if missed else 0)


main()
