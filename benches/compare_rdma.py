#!/usr/bin/env python3
"""Runs `ucp perf`, raw verbs and UCX side by side over RDMA, and prints the ratios as Markdown.

RDMA_PAIRS names the devices, as CLIENT:SERVER, and a second pair after a comma adds a case with two
rails. tools/soft-roce sets it. Raw verbs is the perftest package's ib_* programs.

Each case is run in rounds that take the contenders in turn. A ratio is the median over the rounds,
and above 1 means that ucp-rs is faster. Latency is the median half round trip. UCX has a default
and a tuned set-up, of which the better counts. A run that hangs or crashes is noted in the table.
"""

from __future__ import annotations

import argparse
import csv
import ipaddress
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from harness import (
    KIB,
    MIB,
    PORTS,
    BenchError,
    Case,
    Figures,
    common_parser,
    default_ucp,
    explain,
    figures_of,
    install_ucx,
    print_table,
    rotated,
    run_main,
    run_pair,
    status,
)

TWO_RAILS = Case("tag_bw", MIB, options=("2rails",))
# Each case's counterpart in raw verbs. A large tagged message is read by its receiver.
CASES = {
    Case("tag_lat", 8, outstanding=1): "ib_send_lat",
    Case("ucp_put_lat", 8, outstanding=1): "ib_write_lat",
    Case("tag_bw", 8): "ib_send_bw",
    Case("tag_bw", 4 * KIB): "ib_send_bw",
    Case("tag_bw", 64 * KIB): "ib_read_bw",
    Case("tag_bw", MIB): "ib_read_bw",
    Case("stream_bw", 64 * KIB): None,
    Case("ucp_put_bw", 8): "ib_write_bw",
    Case("ucp_put_bw", MIB): "ib_write_bw",
    Case("ucp_get", 4 * KIB): "ib_read_bw",
    Case("ucp_get", MIB): "ib_read_bw",
    TWO_RAILS: None,
}
COUNTS = ("work_requests", "doorbells", "completions", "registrations", "copies")

# With UCX's strong fence, a flush reads from an invalid key, which soft-RoCE answers with an error.
UCX_DEFAULT = {"UCX_TLS": "rc", "UCX_FENCE_MODE": "weak"}
# On a device that it takes to be slow, UCX otherwise copies even large puts and gets.
UCX_TUNED = UCX_DEFAULT | {"UCX_ZCOPY_THRESH": "1k"}
UCX_TUNED_OUTSTANDING = 128
# The rounds after which only the better of UCX's set-ups goes on. UCX is slow to start.
HEATS = 2
# A contender that has failed this often in a case is not tried again.
MAX_FAILURES = 2


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    # None on InfiniBand, which needs none.
    gid_index: int | None

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


@dataclass(frozen=True)
class Side:
    """The client or the server."""

    ports: Sequence[Port]
    cpu: int | None

    def rails(self, case: Case) -> Sequence[Port]:
        return self.ports[: 2 if case == TWO_RAILS else 1]

    def devices(self, case: Case) -> str:
        return ",".join(port.name for port in self.rails(case))


@dataclass(frozen=True)
class Sample:
    # Both are in messages per second. The score of a latency case comes from its median.
    rate: float
    score: float
    # By side and name.
    counts: Mapping[tuple[str, str], float] = field(default_factory=dict)

    @staticmethod
    def of(case: Case, figures: Figures, counts: Mapping[tuple[str, str], float]) -> Sample:
        score = 1 / figures.median_seconds if case.is_latency else figures.rate
        return Sample(figures.rate, score, counts)


@dataclass(frozen=True)
class Ours:
    path: Path
    name = "ucp-rs"

    def command(self, case: Case, side: Side, iterations: int) -> list[str]:
        settings = ["UCP_TRANSPORTS=verbs", f"UCP_DEVICES={side.devices(case)}", "UCP_RAILS=2"]
        options = perftest_options(case, iterations, case.outstanding)
        return [*settings, str(self.path), "perf", *options, "--counters"]

    def read(self, case: Case, iterations: int, stdout: str, stderr: str) -> Sample:
        lines = itertools.dropwhile(lambda it: not it.startswith("side,"), stderr.splitlines())
        rows = list(csv.DictReader(lines))
        if case == TWO_RAILS and not all("+" in row["rails"] for row in rows):
            raise BenchError(f"ucp-rs did not use two rails:\n{stderr}")
        counts = {(row["side"], name): float(row[name]) for row in rows for name in COUNTS}
        return Sample.of(case, figures_of(stdout, iterations), counts)


@dataclass(frozen=True)
class Ucx:
    path: Path
    tuned: bool

    @property
    def name(self) -> str:
        return "tuned" if self.tuned else "default"

    def command(self, case: Case, side: Side, iterations: int) -> list[str]:
        settings = UCX_TUNED if self.tuned else UCX_DEFAULT
        settings = settings | {"UCX_NET_DEVICES": side.devices(case)}
        # It takes one index for all devices, and otherwise chooses by itself.
        index, *others = {port.gid_index for port in side.rails(case)}
        if index is not None and not others:
            settings["UCX_IB_GID_INDEX"] = str(index)
        outstanding = UCX_TUNED_OUTSTANDING if self.tuned else case.outstanding
        assignments = [f"{name}={value}" for name, value in settings.items()]
        return [*assignments, str(self.path), *perftest_options(case, iterations, outstanding)]

    def read(self, case: Case, iterations: int, stdout: str, _stderr: str) -> Sample:
        return Sample.of(case, figures_of(stdout, iterations), {})


@dataclass(frozen=True)
class Raw:
    name: str

    def command(self, case: Case, side: Side, iterations: int) -> list[str]:
        port = side.ports[0]
        command = [self.name, "-F", "-d", port.device, "-i", str(port.number)]
        command += [] if port.gid_index is None else ["-x", str(port.gid_index)]
        # Finding the peak takes time that grows with the square of the count.
        command += [] if case.is_latency else ["--noPeak"]
        return [*command, "-s", str(case.size), "-n", str(iterations)]

    def read(self, case: Case, iterations: int, stdout: str, _stderr: str) -> Sample:
        for cells in map(str.split, stdout.splitlines()):
            if cells[:2] != [str(case.size), str(iterations)]:
                continue
            if case.is_latency:
                typical, mean = float(cells[4]), float(cells[5])
                return Sample(1e6 / mean, 1e6 / typical)
            # From whichever column rounding has hurt less: MiB/s to 2 places, or M/s to 6.
            bandwidth, millions = float(cells[3]), float(cells[4])
            rate = bandwidth * MIB / case.size if bandwidth > millions * 1e4 else millions * 1e6
            return Sample(rate, rate)
        raise BenchError(f"the client printed no figures:\n{stdout}")


def perftest_options(case: Case, iterations: int, outstanding: int) -> list[str]:
    options = ["-f", "-v", "-t", case.test, "-s", str(case.size), "-O", str(outstanding)]
    return [*options, "-n", str(iterations), "-w", str(iterations // 10)]


@dataclass
class Series:
    """One contender's rounds of one case."""

    contender: Ours | Ucx | Raw
    case: Case
    # By round.
    samples: dict[int, Sample] = field(default_factory=dict)
    failures: Counter[str] = field(default_factory=Counter)
    retired: bool = False

    @property
    def score(self) -> float:
        return median([sample.score for sample in self.samples.values()] or [0])

    def figure(self) -> str:
        return self.case.describe(self.score) if self.samples else "-"

    def ratio_to(self, other: Series) -> str:
        rounds = self.samples.keys() & other.samples.keys()
        ratios = [self.samples[it].score / other.samples[it].score for it in rounds]
        return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if ratios else "-"

    def notes(self) -> list[str]:
        who = ("UCX " if isinstance(self.contender, Ucx) else "") + self.contender.name
        runs = len(self.samples) + self.failures.total()
        return [f"{who} {how} in {count} of {runs} runs" for how, count in self.failures.items()]


@dataclass(frozen=True)
class Group:
    """All the contenders in one case."""

    ours: Series
    raw: Series | None
    ucx: Sequence[Series]

    @property
    def all(self) -> list[Series]:
        return [self.ours, *([self.raw] if self.raw else []), *self.ucx]

    def best_ucx(self) -> Series:
        """A retired set-up is judged no more, since speeds drift."""
        return max(self.ucx, key=lambda it: (not it.retired and bool(it.samples), it.score))

    def end_heats(self) -> None:
        best = self.best_ucx()
        for series in self.ucx:
            series.retired |= series is not best

    def figures(self) -> list[str]:
        ours, raw, ucx = self.ours, self.raw, self.best_ucx()
        return [
            f"`{ours.case.name}`",
            ours.figure(),
            f"{raw.figure()} (`{raw.contender.name}`)" if raw else "-",
            ours.ratio_to(raw) if raw else "-",
            f"{ucx.figure()} ({ucx.contender.name})" if ucx.samples else "-",
            ours.ratio_to(ucx),
            "; ".join(note for series in self.all for note in series.notes()),
        ]

    def counts(self) -> list[str]:
        def count(side: str, name: str) -> str:
            return f"{median(it.counts[side, name] for it in self.ours.samples.values()):.2f}"

        cells = (f"{count('client', name)} + {count('server', name)}" for name in COUNTS)
        return [f"`{self.ours.case.name}`", *cells]


@dataclass(frozen=True)
class Bench:
    client: Side
    server: Side
    server_address: str
    server_prefix: Sequence[str]
    rounds: int
    seconds: float
    verbose: bool

    def interleave(self, groups: Sequence[Group]) -> None:
        for number, group in itertools.product(range(self.rounds), groups):
            status(f"round {number + 1} of {self.rounds}, {group.ours.case.name}")
            if number == HEATS:
                group.end_heats()
            for series in rotated(group.all, number):
                if not series.retired:
                    self.take_turn(series, number)
        status("")

    def take_turn(self, series: Series, number: int) -> None:
        try:
            series.samples[number] = self.measure(series)
        except BenchError as error:
            status("")
            print(f"{series.case.name}: {explain(error)}", file=sys.stderr)
            series.failures[error.summary] += 1
            series.retired = series.failures.total() >= MAX_FAILURES

    def measure(self, series: Series) -> Sample:
        """The first round starts with a trial, which counts if it turns out long enough."""
        case = series.case
        if rates := [sample.rate for sample in series.samples.values()]:
            return self.run(series, case.iterations_in(self.seconds, median(rates)))
        iterations = case.trial_iterations
        while True:
            sample = self.run(series, iterations)
            fitting = case.iterations_in(self.seconds, sample.rate)
            if fitting <= 3 * iterations:
                return sample
            iterations = fitting

    def run(self, series: Series, iterations: int) -> Sample:
        contender, case, port = series.contender, series.case, next(PORTS)
        patience = 30 + 10 * self.seconds

        def command(side: Side) -> list[str]:
            # No word needs quoting, so a prefix may pass them through a shell or not.
            pin = [] if side.cpu is None else ["taskset", "-c", str(side.cpu)]
            return [*pin, "env", *contender.command(case, side, iterations), "-p", str(port)]

        # Killing a prefix such as ssh leaves its command running.
        limit = ["timeout", "-s", "KILL", f"{patience + 5:.0f}"] if self.server_prefix else []
        server, client = limit + command(self.server), [*command(self.client), self.server_address]
        environment = {k: v for k, v in os.environ.items() if not k.startswith("UCX_")}
        start = time.monotonic()
        done = run_pair(server, client, port, environment, patience, self.server_prefix)
        try:
            sample = contender.read(case, iterations, done.stdout, done.stderr)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise BenchError(f"the figures cannot be read:\n{done.stdout}") from error
        if not sample.score > 0:
            raise BenchError(f"the figures are zero:\n{done.stdout}")
        if self.verbose:
            took = f"{iterations} iterations, {time.monotonic() - start:.1f} s in all"
            print(
                case.name, contender.name, case.describe(sample.score), f"({took})", file=sys.stderr
            )
        return sample


def find_port(device: str, prefix: Sequence[str]) -> Port:
    """A device's first active port, and on RoCE its best GID: v2, and IPv4 or else routable."""
    root = f"/sys/class/infiniband/{device}/ports"
    # The status says nothing, since the entries of unused GIDs cannot be read.
    command = [*prefix, "grep", "-rs", "--exclude-dir=counters", "--exclude-dir=hw_counters", "."]
    try:
        found = subprocess.run(
            [*command, root],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
    except OSError as error:
        raise BenchError(f"{shlex.join(command)} failed: {error}") from error
    files = dict(re.findall(rf"^{re.escape(root)}/([^:]+):(.*)$", found.stdout, re.MULTILINE))
    active = [name for name, text in files.items() if text.endswith(" ACTIVE")]
    if not active:
        raise BenchError(f"{device} is not a device with an active port; see `ucp info`")
    number = min(int(name.split("/")[0]) for name in active)
    if files[f"{number}/link_layer"] != "Ethernet":
        return Port(device, number, None)

    def rank(index: int) -> tuple[bool, bool, bool, int]:
        gid = ipaddress.IPv6Address(files[f"{number}/gids/{index}"])
        is_v2 = "v2" in files[f"{number}/gid_attrs/types/{index}"]
        return not is_v2, gid.ipv4_mapped is None, gid.is_link_local, index

    used = [int(Path(name).name) for name in files if name.startswith(f"{number}/gid_attrs/types/")]
    if not used:
        raise BenchError(f"{device} has no GID; give its interface an IP address")
    return Port(device, number, min(used, key=rank))


def device_pairs() -> list[tuple[str, str]]:
    text = os.environ.get("RDMA_PAIRS", "")
    if not re.fullmatch(r"[\w.-]+:[\w.-]+(,[\w.-]+:[\w.-]+)*", text):
        raise BenchError("set RDMA_PAIRS, such as mlx5_0:mlx5_1, or run this with tools/soft-roce")
    return re.findall(r"([^:,]+):([^:,]+)", text)[:2]


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__, CASES, rounds=5, seconds=0.4, cpus="no pinning")
    add = parser.add_argument
    add(
        "--server-prefix",
        type=shlex.split,
        default=[],
        metavar="COMMAND",
        help="runs the servers, such as 'ssh HOST'; the programs must have the same paths there",
    )
    add("--server-address", default="127.0.0.1", help="for the set-up (default: %(default)s)")
    add("--verbose", action="store_true", help="reports each run on standard error")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or not 0 < arguments.seconds <= 30:
        parser.error("--rounds must be at least 1, and --seconds up to 30")
    return arguments


def main() -> None:
    arguments, pairs, start = parse_arguments(), device_pairs(), time.monotonic()
    cases = [it for it in CASES if it.name in arguments.cases and (it != TWO_RAILS or pairs[1:])]
    if not cases:
        raise BenchError("two rails need a second pair in RDMA_PAIRS")
    if missing := [tool for case in cases if (tool := CASES[case]) and not shutil.which(tool)]:
        raise BenchError(f"{missing[0]} is missing; install the perftest package")
    ucp = (arguments.ucp or default_ucp()).absolute()
    ucx_perftest = (arguments.ucx_perftest or install_ucx()).absolute()

    server_cpu, client_cpu = arguments.cpus or (None, None)
    prefix = arguments.server_prefix
    client = Side([find_port(device, []) for device, _ in pairs], client_cpu)
    server = Side([find_port(device, prefix) for _, device in pairs], server_cpu)
    bench = Bench(
        client,
        server,
        arguments.server_address,
        prefix,
        arguments.rounds,
        arguments.seconds,
        arguments.verbose,
    )
    # The tuning makes no difference to the latency of a small message.
    set_ups = [Ucx(ucx_perftest, tuned) for tuned in (False, True)]
    groups = [
        Group(
            Series(Ours(ucp), case),
            Series(Raw(tool), case) if (tool := CASES[case]) else None,
            [Series(it, case) for it in set_ups if not (it.tuned and case.is_latency)],
        )
        for case in cases
    ]
    bench.interleave(groups)

    print(f"Medians of {bench.rounds} rounds of {bench.seconds} s,", end=" ")
    print(f"from {client.ports[0].name} to {server.ports[0].name},", end=" ")
    print(f"in {time.monotonic() - start:.0f} s. An MB is 10^6 bytes.\n")
    headings = ["Case", "ucp-rs", "Raw verbs", "Ratio (range)", "UCX", "Ratio (range)", "Notes"]
    print_table("Figures", headings, (group.figures() for group in groups))
    headings = ["Case", *(name.replace("_", " ").capitalize() for name in COUNTS)]
    rows = (group.counts() for group in groups if group.ours.samples)
    print_table("Counts of ucp-rs per operation, client + server", headings, rows)
    if any(group.ours.failures for group in groups):
        raise BenchError("a run of ucp-rs failed")


if __name__ == "__main__":
    run_main(main)
