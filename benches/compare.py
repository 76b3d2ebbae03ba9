#!/usr/bin/env python3
"""Runs `ucp perf` and UCX's `ucx_perftest` side by side, and prints the ratios as Markdown.

Both run in a network namespace that has only loopback, with the server on one CPU and the client
on another. Speeds drift, so each case is run in many short rounds that take the contenders in
turn. A case's ratio is the median over its rounds, against whichever of UCX's default and tuned
set-ups did better. Above 1 means that ucp-rs is faster.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean, median

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
TRANSPORTS = ("shm", "tcp")
UCX_PACKAGE = "ucx=1.22.0"
REPOSITORY = Path(__file__).resolve().parent.parent

# Only a run that hangs takes this long.
PATIENCE_SECONDS = 120
# A trial run this long predicts the rate well enough.
TRIAL_SECONDS = 0.02
# Below the ephemeral range. Each run takes the next, so none meets a socket that is still closing.
PORTS = itertools.cycle(range(14000, 30000))


class BenchError(Exception):
    """A fault that the user can do something about."""


@dataclass(frozen=True)
class Case:
    test: str
    size: int
    outstanding: int = 32
    # The last word is part of the case's name.
    options: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        suffix = [word.lstrip("-") for word in self.options[-1:]]
        return "-".join([self.test, size_name(self.size), *suffix])

    def describe(self, rate: float) -> str:
        """A rate in messages per second, in the unit that suits the case."""
        if self.test.endswith("_lat"):
            return f"{1e6 / rate:.3g} µs"
        if self.size < KIB:
            return f"{rate / 1e6:.3g} M/s"
        return f"{rate * self.size / 1e9:.3g} GB/s"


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
)
OTHER_CASES = (
    Case("tag_bw", 8, options=("-M", "multi")),
    Case("tag_lat", 8, outstanding=1, options=("-E", "sleep")),
)
FRESH_CASES = tuple(Case("tag_bw", size, options=("--fresh",)) for size in (64 * KIB, MIB))
ABORT_CASES = tuple(Case("get_abort", size, outstanding=1) for size in (64 * MIB, GIB))
CASES = MAIN_CASES + OTHER_CASES + FRESH_CASES + ABORT_CASES


@dataclass(frozen=True)
class Contender:
    """A program that takes the options of ucx_perftest, set up for one transport."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    options: Sequence[str] = ()


@dataclass(frozen=True)
class Figures:
    # In messages per second, over the whole run.
    rate: float
    median_seconds: float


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
            first = number % len(group)
            for series in [*group[first:], *group[:first]]:
                rate = self.run(series.contender, series.case, series.iterations).rate
                series.rates.append(rate)
                # Set-up costs weigh on a short trial, so each round corrects the count.
                series.iterations = self.iterations_at(median(series.rates), series.case)
        status("")

    def calibrate(self, contender: Contender, case: Case) -> int:
        """The number of iterations that takes about as long as a run should."""
        iterations = max(2, min(2000, 16 * MIB // case.size))
        while True:
            rate = self.run(contender, case, iterations).rate
            if iterations / rate >= TRIAL_SECONDS:
                return self.iterations_at(rate, case)
            iterations = max(2 * iterations, int(3 * TRIAL_SECONDS * rate))

    def iterations_at(self, rate: float, case: Case) -> int:
        messages = 2 if case.test.endswith("_lat") else 1
        # Warm-up is at most a tenth of the count, so fewer than ten would get none.
        return max(10, round(rate * self.seconds / messages))

    def run(self, contender: Contender, case: Case, iterations: int) -> Figures:
        port = next(PORTS)
        common = [*contender.command, "-p", str(port)]
        client = [*common, "127.0.0.1", "-c", str(self.client_cpu), "-f", "-v", "-t", case.test]
        client += ["-s", str(case.size), "-O", str(case.outstanding), *case.options]
        client += ["-n", str(iterations), "-w", str(iterations // 10), *contender.options]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("UCX_")}
        environment = {**inherited, **contender.environment}
        output = run_pair([*common, "-c", str(self.server_cpu)], client, port, environment)
        # UCX logs to standard output too.
        table = itertools.dropwhile(lambda line: not line.startswith("iterations,"), output)
        for row in csv.DictReader(table):
            if row["iterations"].strip() == str(iterations):
                return Figures(rate_of(row), float(row["50.0_percentile_lat"]) / 1e6)
        raise BenchError("\n".join([f"no figures from {shlex.join(client)}", *output]))


def rate_of(row: Mapping[str, str]) -> float:
    """From whichever column rounding has hurt less."""
    rate, micros = float(row["overall_mr"]), float(row["overall_lat"])
    return rate if rate > micros * 1000 else 1e6 / micros


def run_pair(
    server: Sequence[str], client: Sequence[str], port: int, environment: Mapping[str, str]
) -> list[str]:
    """Runs a server and then its client, and returns the client's lines."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(server, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            await_listener(port, process)
            return capture(client, environment, PATIENCE_SECONDS).splitlines()
        except BenchError as error:
            log.seek(0)
            raise BenchError(f"{error}\nthe server said:\n{log.read()}") from error
        finally:
            process.kill()


def await_listener(port: int, server: subprocess.Popen[bytes]) -> None:
    """Asks the kernel, since a server would take a trial connection for its one client."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    listening = f":{port:04X} 00000000:0000 0A"
    while listening not in Path("/proc/net/tcp").read_text():
        if server.poll() is not None or time.monotonic() > deadline:
            raise BenchError("the server did not start")
        time.sleep(0.002)


def capture(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> str:
    try:
        done = subprocess.run(
            command, env=environment, timeout=timeout, capture_output=True, text=True, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchError(f"{shlex.join(command)} failed: {error}") from error
    if done.returncode != 0:
        raise BenchError(f"{shlex.join(command)} failed:\n{done.stderr}{done.stdout}")
    return done.stdout


def compare(bench: Bench, transport: str, cases: Sequence[Case]) -> None:
    contenders = [bench.ours(transport), *bench.theirs(transport)]
    groups = [[Series(contender, case) for contender in contenders] for case in cases]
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
    if main_cases := [case for case in cases if case in MAIN_CASES]:
        print_table(transport, headings, (rows[case] for case in main_cases))
        mean = geometric_mean(ratios[case] for case in main_cases)
        worst = min(main_cases, key=lambda case: ratios[case])
        print(f"Geometric mean of {len(main_cases)} cases: **{mean:.2f}x**.", end=" ")
        print(f"Worst: **{ratios[worst]:.2f}x** (`{worst.name}`).\n", flush=True)
    if others := [rows[case] for case in cases if case not in MAIN_CASES]:
        print_table(f"{transport}: the threaded worker, and sleeping", headings, others)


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


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"### {title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(row), "|")
    print(flush=True)


def status(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def size_name(size: int) -> str:
    units = ((GIB, "G"), (MIB, "M"), (KIB, "K"), (1, ""))
    return next(f"{size // unit}{suffix}" for unit, suffix in units if size % unit == 0)


def build_ucp() -> Path:
    print("building ucp", file=sys.stderr)
    command = ["cargo", "build", "--release", "--package", "ucp-cli", "--message-format=json"]
    output = capture([*command, "--manifest-path", str(REPOSITORY / "Cargo.toml")])
    built = (json.loads(line).get("executable") for line in output.splitlines())
    return next(Path(path) for path in built if path)


def install_ucx() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache / "ucp-rs" / UCX_PACKAGE.replace("=", "-")
    program = prefix / "bin" / "ucx_perftest"
    if not program.exists():
        if not shutil.which("micromamba"):
            raise BenchError("install micromamba, or name a ucx_perftest with --ucx-perftest")
        print(f"installing {UCX_PACKAGE} in {prefix}", file=sys.stderr)
        capture(["micromamba", "create", "-y", "-p", str(prefix), "-c", "conda-forge", UCX_PACKAGE])
    return program


def restart_isolated(ucp: Path, ucx_perftest: Path) -> None:
    """Replaces this process with one in a new network namespace, where nothing can be fetched."""
    unshare = ["unshare", "--net"] + ([] if os.geteuid() == 0 else ["--map-root-user"])
    # A failure here can be explained, unlike one after the exec.
    capture([*unshare, "true"])
    found = ["--ucp", str(ucp), "--ucx-perftest", str(ucx_perftest), "--isolated"]
    os.execvp(unshare[0], [*unshare, sys.executable, __file__, *sys.argv[1:], *found])


def names_from(valid: Sequence[str]) -> Callable[[str], list[str]]:
    """A parser of comma lists. A test's name stands for all its cases."""

    def parse(text: str) -> list[str]:
        chosen: list[str] = []
        for word in (word.strip().lower() for word in text.split(",")):
            exact = [name for name in valid if name.lower() == word]
            found = exact or [name for name in valid if name.lower().startswith(f"{word}-")]
            if not found:
                raise argparse.ArgumentTypeError(f"{word!r} is none of {', '.join(valid)}")
            chosen += found
        return [name for name in valid if name in chosen]

    return parse


def cpu_pair(text: str) -> list[int]:
    server, client = text.split(",")
    return [int(server), int(client)]


def parse_arguments() -> argparse.Namespace:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(names)}.")
    add = parser.add_argument
    add("--transports", type=names_from(TRANSPORTS), default=TRANSPORTS, help="default: shm,tcp")
    add("--cases", type=names_from(names), default=names, help="such as tag_bw-4K,ucp_get")
    add("--rounds", type=int, default=7, help="of each case (default: %(default)s)")
    add("--seconds", type=float, default=0.2, help="of each run (default: %(default)s)")
    add("--cpus", type=cpu_pair, metavar="SERVER,CLIENT", help="default: the first two")
    add("--ucp", type=Path, help="the ucp binary (default: cargo builds it)")
    add("--ucx-perftest", type=Path, help=f"default: micromamba installs {UCX_PACKAGE} in a cache")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0 < arguments.seconds <= PATIENCE_SECONDS / 4:
        parser.error(f"--rounds must be at least 1, and --seconds up to {PATIENCE_SECONDS // 4}")
    arguments.cpus = arguments.cpus or sorted(os.sched_getaffinity(0))[:2]
    if len(arguments.cpus) == 1:
        parser.error("the server and the client need a CPU each")
    for program in (arguments.ucp, arguments.ucx_perftest):
        if program and not (program.is_file() and os.access(program, os.X_OK)):
            parser.error(f"{program} is not a program")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    ucp = (arguments.ucp or build_ucp()).absolute()
    ucx_perftest = (arguments.ucx_perftest or install_ucx()).absolute()
    if not arguments.isolated:
        restart_isolated(ucp, ucx_perftest)
    capture(["ip", "link", "set", "lo", "up"])

    server_cpu, client_cpu = arguments.cpus
    bench = Bench(ucp, ucx_perftest, server_cpu, client_cpu, arguments.rounds, arguments.seconds)
    print(f"Medians of {bench.rounds} rounds of {bench.seconds} s, on CPUs", end=" ")
    print(f"{server_cpu} and {client_cpu}. A GB is 10^9 bytes.\n", flush=True)
    for transport in arguments.transports:
        for section, cases in (
            (compare, MAIN_CASES + OTHER_CASES),
            (compare_fresh, FRESH_CASES),
            (compare_aborts, ABORT_CASES),
        ):
            if chosen := [case for case in cases if case.name in arguments.cases]:
                section(bench, transport, chosen)


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        status("")
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
