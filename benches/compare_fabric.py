#!/usr/bin/env python3
"""Runs `ucp perf` over libfabric beside `fi_pingpong`, and prints the ratios as Markdown.

Both use the same provider, on this host. With RDMA_PAIRS set, as tools/soft-roce does, the ends of
a verbs provider are on the first pair's two devices. Each case is run in rounds that take the two
in turn. A ratio is the median over the rounds, and above 1 means that ucp-rs is faster.

fi_pingpong has one message in flight, and gives its mean time. So tag_lat is the same work, and
tag_bw has 32 in flight against that one.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from harness import (
    MIB,
    PORTS,
    BenchError,
    Case,
    capture,
    common_parser,
    default_ucp,
    figures_of,
    print_table,
    rotated,
    run_main,
    run_pair,
    status,
)

CASES = (Case("tag_lat", 8, outstanding=1), Case("tag_lat", MIB, 1), Case("tag_bw", MIB))

# Both addresses are the guest's own, so fi_pingpong would otherwise start from the server's device.
GUEST_ROUTES = (
    "rule add pref 10 to 10.77.0.2 iif lo lookup 10",
    "route add 10.77.0.2 dev veth0 src 10.77.0.1 table 10",
    "rule add pref 20 lookup local",
    "rule del pref 0",
)


@dataclass
class Series:
    """One contender's rounds of one case. With no `ucp`, that is fi_pingpong."""

    ucp: Path | None
    provider: str
    case: Case
    rates: list[float] = field(default_factory=list)

    def command(self, device: str | None, port: int, iterations: int, serves: bool) -> list[str]:
        size, peer = str(self.case.size), [] if serves else ["127.0.0.1"]
        if self.ucp is None:
            command = ["fi_pingpong", "-p", self.provider, "-e", "rdm", "-S", size]
            command += ["-d", device] if device else []
            return [*command, "-I", str(iterations), "-B" if serves else "-P", str(port), *peer]
        command = ["UCP_TRANSPORTS=fabric", f"UCP_DEVICES={device or ''}", str(self.ucp), "perf"]
        command += ["-f", "-v", "-t", self.case.test, "-s", size, "-O", str(self.case.outstanding)]
        return [
            *command,
            "-n",
            str(iterations),
            "-w",
            str(iterations // 10),
            "-p",
            str(port),
            *peer,
        ]

    def run(self, iterations: int, cpus: Sequence[int] | None) -> float:
        """Returns messages per second."""
        port, pair = next(PORTS), os.environ.get("RDMA_PAIRS", "").split(",")[0]
        devices = pair.split(":")[::-1] if pair and self.provider.startswith("verbs") else []
        server, client = (
            [
                *(["taskset", "-c", str(cpus[side])] if cpus else []),
                "env",
                *self.command(devices[side] if devices else None, port, iterations, side == 0),
            ]
            for side in (0, 1)
        )
        environment = {"FI_TCP_IFACE": "lo", **os.environ, "FI_PROVIDER": self.provider}
        output = run_pair(server, client, port, environment).stdout
        if self.ucp is not None:
            return figures_of(output, iterations).rate
        try:
            # From whichever column rounding has hurt less.
            megabytes, micros = map(float, output.splitlines()[-1].split()[5:7])
        except (IndexError, ValueError) as error:
            raise BenchError(f"fi_pingpong printed no figures:\n{output}") from error
        return megabytes * 1e6 / self.case.size if megabytes > micros else 1e6 / micros


def measure(groups: Sequence[Sequence[Series]], arguments: argparse.Namespace) -> None:
    for number, group in itertools.product(range(arguments.rounds), groups):
        status(f"round {number + 1} of {arguments.rounds}, {group[0].provider}")
        for series in rotated(group, number):
            case = series.case
            rates = series.rates or [series.run(max(10, case.trial_iterations), arguments.cpus)]
            iterations = case.iterations_in(arguments.seconds, median(rates))
            series.rates.append(series.run(iterations, arguments.cpus))
    status("")


def row(ours: Series, raw: Series) -> list[str]:
    ratios = [mine / theirs for mine, theirs in zip(ours.rates, raw.rates, strict=True)]
    figures = [ours.case.describe(median(series.rates)) for series in (ours, raw)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [f"`{ours.provider}`", f"`{ours.case.name}`", *figures, f"{median(ratios):.2f}x", spread]


def main() -> None:
    parser = common_parser(__doc__, CASES, rounds=9, seconds=0.5, cpus="no pinning", ucx=False)
    parser.add_argument("--providers", default="tcp;ofi_rxm,shm", help="default: %(default)s")
    arguments = parser.parse_args()
    if not shutil.which("fi_pingpong"):
        raise BenchError("fi_pingpong is missing; install the libfabric-bin package")
    ucp = (arguments.ucp or default_ucp()).absolute()
    if "RDMA_GUEST" in os.environ:
        for words in GUEST_ROUTES:
            capture(["ip", *words.split()])
    groups = [
        (Series(ucp, provider.strip(), case), Series(None, provider.strip(), case))
        for provider in arguments.providers.split(",")
        for case in CASES
        if case.name in arguments.cases
    ]
    measure(groups, arguments)
    headings = ["Provider", "Case", "ucp-rs", "fi_pingpong", "Ratio", "Range of rounds"]
    title = f"Medians of {arguments.rounds} rounds of {arguments.seconds} s"
    print_table(title, headings, itertools.starmap(row, groups))


if __name__ == "__main__":
    run_main(main)
