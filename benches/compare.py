#!/usr/bin/env python3
"""Runs `ucp perf` and UCX's `ucx_perftest` side by side, and prints the ratios as Markdown.

Both run in a network namespace that has only loopback, with the server on one CPU and the client
on another. Speeds drift, so each case is run in many short rounds that take the contenders in
turn. A case's ratio is the median over its rounds, against whichever of UCX's default and tuned
set-ups did better. Above 1 means that ucp-rs is faster.

ucx_perftest has no batches, so for those ucx_batch.c stands in. It is built with `cc`, against the
UCX that ucx_perftest belongs to, and runs each set-up with memory that UCX allocates and with
memory that it is given.
"""

from __future__ import annotations

import argparse
import itertools
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean, median

from harness import (
    GIB,
    KIB,
    MIB,
    PATIENCE_SECONDS,
    PORTS,
    Case,
    Figures,
    build_ucp,
    capture,
    common_parser,
    figures_of,
    install_ucx,
    names_from,
    print_table,
    rotated,
    run_main,
    run_pair,
    status,
)

TRANSPORTS = ("shm", "tcp")
ATOMICS = ("ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap")
# A trial run this long predicts the rate well enough.
TRIAL_SECONDS = 0.02
MAIN_CASES = (
    Case("tag_lat", 8, outstanding=1),
    Case("tag_bw", 8),
    Case("tag_bw", 4 * KIB),
    Case("tag_bw", 64 * KIB),
    Case("tag_bw", MIB),
    Case("tag_bw", 64 * MIB, outstanding=4),
    Case("stream_bw", 256),
    Case("stream_bw", 64 * KIB),
    Case("ucp_put_bw", 8),
    Case("ucp_put_bw", MIB),
    Case("ucp_get", 4 * KIB),
    Case("ucp_get", MIB),
    Case("ucp_am_bw", 256),
    Case("ucp_fadd", 8),
    Case("tag_bw", 8, options=("-M", "multi")),
    Case("tag_lat", 8, outstanding=1, options=("-E", "sleep")),
)
POOL = 512 * MIB
BATCH_GETS, BATCH_PUTS = (
    tuple(Case(test, size, outstanding=1, blocks=2048) for size in (4 * KIB, 32 * KIB))
    for test in ("batch_get", "batch_put")
)
OTHER_CASES = (
    Case("tag_sync_lat", 8, outstanding=1),
    Case("tag_sync_bw", 8),
    Case("ucp_am_lat", 8, outstanding=1),
    Case("ucp_am_bw", MIB),
    Case("ucp_add", 8),
    Case("ucp_swap", 8),
    Case("ucp_cswap", 8),
)
FRESH_CASES = tuple(Case("tag_bw", size, options=("--fresh",)) for size in (64 * KIB, MIB))
ABORT_CASES = tuple(Case("get_abort", size, outstanding=1) for size in (64 * MIB, GIB))
DEFAULT_CASES = MAIN_CASES + BATCH_GETS + FRESH_CASES + ABORT_CASES
OPTIONAL_CASES = OTHER_CASES + BATCH_PUTS


@dataclass(frozen=True)
class Contender:
    """A program that takes the options of ucx_perftest, set up for one transport."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    options: Sequence[str] = ()

    def can_run(self, case: Case) -> bool:
        """With error handling on shm, UCX finds no protocol for an atomic."""
        return "-e" not in self.options or case.test not in ATOMICS


@dataclass
class Series:
    """One contender's rounds of one case."""

    contender: Contender
    case: Case
    iterations: int = 0
    rates: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Bench:
    ucp: Path
    ucx_perftest: Path
    server_cpu: int
    client_cpu: int
    rounds: int
    seconds: float

    def ours(self, transport: str) -> Contender:
        return Contender("ucp-rs", [str(self.ucp), "perf"], {"UCP_TRANSPORTS": transport})

    def theirs(self, transport: str) -> list[Contender]:
        command, devices = [str(self.ucx_perftest)], {"UCX_NET_DEVICES": "lo"}
        if transport == "shm":
            tuned = devices | {"UCX_MM_ERROR_HANDLING": "y"}
            return [
                Contender("default", command, devices),
                Contender("tuned", command, tuned, ["-e"]),
            ]
        default = devices | {"UCX_TLS": "tcp"}
        tuned = default | {"UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m"}
        return [Contender("default", command, default), Contender("tuned", command, tuned)]

    def interleave(self, groups: Sequence[Sequence[Series]], label: str) -> None:
        """Fills in the rates. A group's series run back to back, and take turns at going first."""
        for series in itertools.chain(*groups):
            status(f"{label}: calibrating {series.case.name}")
            series.iterations = self.calibrate(series.contender, series.case)
        for number, group in itertools.product(range(self.rounds), groups):
            status(f"{label}: round {number + 1} of {self.rounds}, {group[0].case.name}")
            for series in rotated(group, number):
                rate = self.run(series.contender, series.case, series.iterations).rate
                series.rates.append(rate)
                # Set-up costs weigh on a short trial, so each round corrects the count.
                series.iterations = series.case.iterations_in(self.seconds, median(series.rates))
        status("")

    def calibrate(self, contender: Contender, case: Case) -> int:
        """The number of iterations that takes about as long as a run should."""
        iterations = case.trial_iterations
        while True:
            rate = self.run(contender, case, iterations).rate
            if iterations / rate >= TRIAL_SECONDS:
                return case.iterations_in(self.seconds, rate)
            iterations = max(2 * iterations, int(3 * TRIAL_SECONDS * rate))

    def run(self, contender: Contender, case: Case, iterations: int) -> Figures:
        port = next(PORTS)
        common = [*contender.command, "-p", str(port)]
        client = [*common, "127.0.0.1", "-c", str(self.client_cpu), "-f", "-v", "-t", case.test]
        client += ["-s", str(case.size), "-O", str(case.outstanding), *case.options]
        client += ["--blocks", str(case.blocks), "--pool", str(POOL)] if case.is_batch else []
        client += ["-n", str(iterations), "-w", str(iterations // 10), *contender.options]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("UCX_")}
        environment = {**inherited, **contender.environment}
        output = run_pair([*common, "-c", str(self.server_cpu)], client, port, environment)
        return figures_of(output.stdout, iterations)


def compare_main(bench: Bench, transport: str, cases: Sequence[Case]) -> None:
    ratios = compare(bench, transport, cases, bench.theirs(transport), transport)
    worst = min(cases, key=lambda case: ratios[case])
    print(
        f"Geometric mean of {len(cases)} cases: **{geometric_mean(ratios.values()):.2f}x**.",
        end=" ",
    )
    print(f"Worst: **{ratios[worst]:.2f}x** (`{worst.name}`).\n", flush=True)


def compare_others(bench: Bench, transport: str, cases: Sequence[Case]) -> None:
    compare(bench, transport, cases, bench.theirs(transport), f"{transport}: other tests")


def compare_batches(bench: Bench, transport: str, cases: Sequence[Case]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        command = [str(build_ucx_batch(bench.ucx_perftest, Path(directory)))]
        rivals = [
            Contender(f"{it.name}, {memory}", command, it.environment, [*it.options, *options])
            for it in bench.theirs(transport)
            for memory, options in (("allocated", []), ("given", ["--given"]))
        ]
        title = f"{transport}: {cases[0].blocks:,} random blocks of a {POOL // MIB} MiB pool"
        compare(bench, transport, cases, rivals, title)


def build_ucx_batch(ucx_perftest: Path, directory: Path) -> Path:
    prefix, built = ucx_perftest.resolve().parent.parent, directory / "ucx_batch"
    command = ["cc", "-O2", "-Wall", "-Wextra", "-o", str(built), f"-I{prefix / 'include'}"]
    command += [str(Path(__file__).with_name("ucx_batch.c")), "-lucp", "-lucs"]
    for libraries in (prefix / "lib", prefix / "lib64"):
        command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    capture(command)
    return built


def compare(
    bench: Bench, transport: str, cases: Sequence[Case], rivals: Sequence[Contender], title: str
) -> dict[Case, float]:
    """Prints a table, and returns each case's ratio against the best of `rivals`."""
    contenders = [bench.ours(transport), *rivals]
    groups = [[Series(it, case) for it in contenders if it.can_run(case)] for case in cases]
    bench.interleave(groups, transport)

    rows: dict[Case, list[str]] = {}
    ratios: dict[Case, float] = {}
    for ours, *theirs in groups:
        case, best = ours.case, min(theirs, key=lambda it: median(ratios_of(ours, it)))
        rounds = ratios_of(ours, best)
        ratios[case] = median(rounds)
        rows[case] = [
            f"`{case.name}`",
            case.describe(median(ours.rates)),
            case.describe(median(best.rates)),
            best.contender.name,
            f"{ratios[case]:.2f}x",
            f"{min(rounds):.2f} to {max(rounds):.2f}",
        ]

    headings = ["Case", "ucp-rs", "UCX", "UCX's set-up", "Ratio", "Range of rounds"]
    print_table(title, headings, rows.values())
    return ratios


def ratios_of(ours: Series, theirs: Series) -> list[float]:
    return [a / b for a, b in zip(ours.rates, theirs.rates, strict=True)]


def compare_fresh(bench: Bench, transport: str, cases: Sequence[Case]) -> None:
    """Resending unchanged bytes flatters a single copy. ucx_perftest can do nothing else."""
    ours = bench.ours(transport)
    groups = [[Series(ours, case), Series(ours, replace(case, options=()))] for case in cases]
    bench.interleave(groups, transport)
    rows = (
        [f"`{group[0].case.name}`", *(it.case.describe(median(it.rates)) for it in group)]
        for group in groups
    )
    headings = ["Case", "Written before each send", "Unchanged"]
    print_table(f"{transport}: fresh payloads, ucp-rs alone", headings, rows)


def compare_aborts(bench: Bench, transport: str, cases: Sequence[Case]) -> None:
    ours, rows = bench.ours(transport), []
    for case in cases:
        status(f"{transport}: {case.name}")
        get = bench.run(ours, replace(case, test="ucp_get"), iterations=10).median_seconds
        abort = bench.run(ours, case, iterations=100).median_seconds
        share = f"1/{get / abort:,.0f}"
        rows.append([f"`{case.name}`", f"{get * 1e3:.1f} ms", f"{abort * 1e6:.2f} µs", share])
    status("")
    headings = ["Case", "Whole get", "Abort", "Share"]
    print_table(f"{transport}: aborting a get, ucp-rs alone (medians)", headings, rows)


def restart_isolated(ucp: Path, ucx_perftest: Path) -> None:
    """Replaces this process with one in a new network namespace, where nothing can be fetched."""
    unshare = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    # A failure here can be explained, unlike one after the exec.
    capture([*unshare, "true"])
    found = ["--ucp", str(ucp), "--ucx-perftest", str(ucx_perftest), "--isolated"]
    os.execvp(unshare[0], [*unshare, sys.executable, "-B", *sys.argv, *found])


def parse_arguments() -> argparse.Namespace:
    cases = DEFAULT_CASES + OPTIONAL_CASES
    parser = common_parser(__doc__, cases, rounds=7, seconds=0.2, cpus="the first two")
    parser.set_defaults(cases=[case.name for case in DEFAULT_CASES])
    parser.epilog = f"{parser.epilog} Those from {OPTIONAL_CASES[0].name} on run only if named."
    return add_arguments(parser)


def add_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that `start_bench` needs, and parses the command line."""
    add = parser.add_argument
    add("--transports", type=names_from(TRANSPORTS), default=TRANSPORTS, help="default: shm,tcp")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0 < arguments.seconds <= PATIENCE_SECONDS / 4:
        parser.error(f"--rounds must be at least 1, and --seconds up to {PATIENCE_SECONDS // 4}")
    arguments.cpus = arguments.cpus or sorted(os.sched_getaffinity(0))[:2]
    if len(arguments.cpus) == 1:
        parser.error("the server and the client need a CPU each")
    return arguments


def start_bench(arguments: argparse.Namespace) -> Bench:
    """Builds and installs what is missing, and goes on in a network namespace."""
    ucp = (arguments.ucp or build_ucp()).absolute()
    ucx_perftest = (arguments.ucx_perftest or install_ucx()).absolute()
    if not arguments.isolated:
        restart_isolated(ucp, ucx_perftest)
    capture(["ip", "link", "set", "lo", "up"])

    server_cpu, client_cpu = arguments.cpus
    return Bench(ucp, ucx_perftest, server_cpu, client_cpu, arguments.rounds, arguments.seconds)


def main() -> None:
    arguments = parse_arguments()
    bench = start_bench(arguments)
    print(f"Medians of {bench.rounds} rounds of {bench.seconds} s, on CPUs", end=" ")
    print(f"{bench.server_cpu} and {bench.client_cpu}. A GB is 10^9 bytes.\n", flush=True)
    for transport in arguments.transports:
        for section, cases in (
            (compare_main, MAIN_CASES),
            (compare_others, OTHER_CASES),
            (compare_batches, BATCH_GETS + BATCH_PUTS),
            (compare_fresh, FRESH_CASES),
            (compare_aborts, ABORT_CASES),
        ):
            if chosen := [case for case in cases if case.name in arguments.cases]:
                section(bench, transport, chosen)


if __name__ == "__main__":
    run_main(main)
