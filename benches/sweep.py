#!/usr/bin/env python3
"""Compares `ucp perf` with `ucx_perftest` at odd sizes and several windows, and draws the charts.

The method is that of compare.py. There are too many cases for as many rounds, so each gets one, and
those that then lead by little or not at all get the rest. The charts also have the machine's floor,
from floor.c, and need matplotlib.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from matplotlib import rcParams
from matplotlib.figure import Figure

from compare import Bench, Series, add_arguments, ratios_of, start_bench
from harness import (
    GIB,
    KIB,
    MIB,
    Case,
    capture,
    common_parser,
    print_table,
    rotated,
    run_main,
    size_name,
    status,
)

# Each protocol threshold has a size just past it.
SIZES = (1, 57, 1000, 8 * KIB, 9 * KIB + 1, 64 * KIB + 1, 700_001, 17 * MIB + 1)
LATENCIES = ("tag_lat", "stream_lat", "ucp_am_lat", "ucp_put_lat")
BANDWIDTHS = ("tag_bw", "stream_bw", "ucp_am_bw", "ucp_put_bw", "ucp_get")
ROWS = [(test, 1) for test in LATENCIES] + [(test, it) for test in BANDWIDTHS for it in (1, 4, 32)]
CHARTED = (("tag_lat", 1), ("tag_bw", 32))
HUGE = (("tag_bw", 32), ("ucp_get", 1))
CLOSE = 1.1


@dataclass(frozen=True)
class Result:
    """In messages per second."""

    case: Case
    ours: float
    theirs: float
    ratio: float


def measure_row(bench: Bench, transport: str, cases: Sequence[Case]) -> list[Result]:
    """The cases are in order of size, and each one's rates set the lengths of the next one's runs."""
    # Otherwise UCX leaves an active message where it arrived, and never reads it.
    copy = ["-y"] if cases[0].test.startswith("ucp_am_") else []
    rivals = [replace(it, options=[*it.options, *copy]) for it in bench.theirs(transport)]
    contenders = [bench.ours(transport), *rivals]
    guesses, results = [1e5] * len(contenders), []
    for case in cases:
        status(f"{transport}: {case.name}, {case.outstanding} in flight")
        group = [Series(it, case) for it in contenders]
        for series, guess in zip(group, guesses, strict=True):
            series.iterations = case.iterations_in(bench.seconds, min(guess, 5e9 / case.size))
        for number in range(bench.rounds):
            for series in rotated(group, number):
                series.rates.append(bench.run(series.contender, case, series.iterations).rate)
                series.iterations = case.iterations_in(bench.seconds, median(series.rates))
            best = min(group[1:], key=lambda it: median(ratios_of(group[0], it)))
            ratio = median(ratios_of(group[0], best))
            if ratio >= CLOSE or case.size == GIB:
                break
        guesses = [median(series.rates) for series in group]
        results.append(Result(case, guesses[0], median(best.rates), ratio))
    status("")
    return results


def floor_of(bench: Bench, program: Path, transport: str, result: Result) -> float:
    case = result.case
    command = [str(program), transport, "lat" if case.is_latency else "bw", str(case.size)]
    command += [str(case.iterations_in(bench.seconds, result.ours))]
    command += [str(bench.server_cpu), str(bench.client_cpu)]
    return median(float(capture(command)) for _ in range(1 if case.size == GIB else 3))


def draw(bench: Bench, transport: str, rows: Sequence[Sequence[Result]], directory: Path) -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ucp-rs"})
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "floor"
        capture(["cc", "-O2", "-o", str(program), str(Path(__file__).with_name("floor.c"))])
        floors = [[floor_of(bench, program, transport, it) for it in row] for row in rows]
    for number, (row, floor) in enumerate(zip(rows, floors, strict=True), start=1):
        axes, sizes = figure.add_subplot(1, len(rows), number), [it.case.size for it in row]
        is_latency = row[0].case.is_latency
        for label, style, rates in (
            ("ucp-rs", "C0o-", [it.ours for it in row]),
            ("UCX", "C1s-", [it.theirs for it in row]),
            ("Bare loop", "k:", floor),
        ):
            pairs = zip(sizes, rates, strict=True)
            values = [1e6 / rate if is_latency else size * rate / 1e9 for size, rate in pairs]
            axes.loglog(sizes, values, style, label=label, markersize=4)
        what = "latency" if is_latency else "bandwidth"
        axes.set(title=f"Tagged messages on {transport}: {what}", xlabel="Bytes")
        axes.set_ylabel("µs one way" if is_latency else "GB/s")
        axes.grid(alpha=0.3)
        axes.legend()
    directory.mkdir(parents=True, exist_ok=True)
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(directory / f"{transport}.svg", metadata=metadata)


def parse_arguments() -> argparse.Namespace:
    cases = [Case(test, window) for test, window in ROWS]
    parser = common_parser(__doc__, cases, rounds=5, seconds=0.03, cpus="the first two")
    parser.epilog = f"{parser.epilog} Each is a test, and the operations in flight."
    parser.add_argument("--charts", type=Path, metavar="DIRECTORY", help="default: none are drawn")
    return add_arguments(parser)


def main() -> None:
    arguments = parse_arguments()
    bench = start_bench(arguments)
    for transport in arguments.transports:
        results = {}
        for row in ROWS:
            test, window = row
            if f"{test}-{window}" in arguments.cases or (arguments.charts and row in CHARTED):
                sizes = (*SIZES, GIB) if row in HUGE else SIZES
                cases = [Case(test, size, window) for size in sizes]
                results[row] = measure_row(bench, transport, cases)
        table = (
            [f"`{test}`", str(window), *(f"{it.ratio:.2f}" for it in row), ""][: len(SIZES) + 3]
            for (test, window), row in results.items()
        )
        headings = ["Test", "In flight", *(size_name(size) for size in (*SIZES, GIB))]
        print_table(f"{transport}: ratios by size", headings, table)
        if arguments.charts:
            draw(bench, transport, [results[row] for row in CHARTED], arguments.charts)


if __name__ == "__main__":
    run_main(main)
