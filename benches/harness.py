"""What the comparisons share: running a server and its client, and reading and printing figures."""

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
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
UCX_PACKAGE = "ucx=1.22.0"
SOCKETS = "/proc/net/tcp"
REPOSITORY = Path(__file__).resolve().parent.parent

# Only a run that hangs takes this long.
PATIENCE_SECONDS = 120
# Below the ephemeral range. Each run takes the next, so none meets a socket that is still closing.
PORTS = itertools.cycle(range(14000, 30000))


class BenchError(Exception):
    """A fault that the user can do something about."""

    summary = "failed"


class HangError(BenchError):
    summary = "hung"


class CrashError(BenchError):
    summary = "crashed"


@dataclass(frozen=True)
class Case:
    test: str
    size: int
    outstanding: int = 32
    # The last word is part of the case's name.
    options: tuple[str, ...] = ()
    # How many times `size` an iteration moves.
    blocks: int = 1

    @property
    def name(self) -> str:
        suffix = [word.lstrip("-") for word in self.options[-1:]]
        return "-".join([self.test, size_name(self.size), *suffix])

    @property
    def is_latency(self) -> bool:
        return self.test.endswith("_lat")

    @property
    def is_batch(self) -> bool:
        return self.test.startswith("batch_")

    @property
    def trial_iterations(self) -> int:
        return max(2, min(2000, 16 * MIB // (self.size * self.blocks)))

    def iterations_in(self, seconds: float, rate: float) -> int:
        # Warm-up is at most a tenth of the count, so fewer than ten would get none.
        return max(10, round(rate * seconds / (2 if self.is_latency else 1)))

    def describe(self, rate: float) -> str:
        """A rate in messages per second, in the unit that suits the case."""
        if self.is_latency:
            return scaled(1e6 / rate, "µs", "ms")
        if self.size < KIB:
            return scaled(rate / 1e3, "k/s", "M/s")
        return scaled(rate * self.size * self.blocks / 1e6, "MB/s", "GB/s")


@dataclass(frozen=True)
class Figures:
    # In messages per second, over the whole run.
    rate: float
    median_seconds: float


def figures_of(output: str, iterations: int) -> Figures:
    """Reads the CSV of ucx_perftest or `ucp perf`."""
    # UCX logs to standard output too.
    lines = itertools.dropwhile(lambda it: not it.startswith("iterations,"), output.splitlines())
    for row in csv.DictReader(lines):
        if row["iterations"].strip() == str(iterations):
            return Figures(rate_of(row), float(row["50.0_percentile_lat"]) / 1e6)
    raise BenchError(f"the client printed no figures:\n{output}")


def rate_of(row: Mapping[str, str]) -> float:
    """From whichever column rounding has hurt less."""
    rate, micros = float(row["overall_mr"]), float(row["overall_lat"])
    return rate if rate > micros * 1000 else 1e6 / micros


def rotated(items: Sequence[T], turns: int) -> list[T]:
    first = turns % len(items)
    return [*items[first:], *items[:first]]


def run_pair(
    server: Sequence[str],
    client: Sequence[str],
    port: int,
    environment: Mapping[str, str],
    patience: float = PATIENCE_SECONDS,
    prefix: Sequence[str] = (),
) -> subprocess.CompletedProcess[str]:
    """Runs a server, through `prefix`, and then its client, whose output it returns."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [*prefix, *server], env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        try:
            await_listener(port, process, patience, prefix)
            return complete(client, environment, patience)
        except BenchError as error:
            log.seek(0)
            error.add_note(f"the server said:\n{log.read()}")
            raise
        finally:
            stop(process)


def stop(process: subprocess.Popen[bytes]) -> None:
    """A wrapper such as timeout passes a termination on, but a kill would orphan its command."""
    process.terminate()
    try:
        process.wait(timeout=2)
    except subprocess.TimeoutExpired:
        process.kill()


def await_listener(
    port: int, server: subprocess.Popen[bytes], patience: float, prefix: Sequence[str]
) -> None:
    """Asks the kernel, since a server would take a trial connection for its one client."""
    start = time.monotonic()
    listening = f":{port:04X} 00000000:0000 0A"
    while listening not in (
        capture([*prefix, "cat", SOCKETS]) if prefix else Path(SOCKETS).read_text()
    ):
        waited = time.monotonic() - start
        if server.poll() is not None or waited > patience:
            raise BenchError("the server did not start")
        time.sleep(0.002 + waited / 10)


def capture(command: Sequence[str]) -> str:
    return complete(command).stdout


def complete(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            command,
            env=environment,
            timeout=timeout,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise HangError(f"{shlex.join(command)} did not end in {timeout:.0f} s") from error
    except OSError as error:
        raise BenchError(f"{shlex.join(command)} failed: {error}") from error
    if done.returncode != 0:
        kind = CrashError if done.returncode < 0 else BenchError
        raise kind(f"{shlex.join(command)} failed:\n{done.stderr}{done.stdout}")
    return done


def scaled(value: float, unit: str, thousand: str) -> str:
    return f"{value:.3g} {unit}" if round(value) < 1000 else f"{value / 1000:.3g} {thousand}"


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


def default_ucp() -> Path:
    """An emulated guest would take an hour to build it, and then discard it."""
    if "RDMA_GUEST" not in os.environ:
        return build_ucp()
    path = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")) / "release" / "ucp"
    if not path.exists():
        raise BenchError("run `cargo build --release -p ucp-cli` first, outside the guest")
    return path


def install_ucx() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache / "ucp-rs" / UCX_PACKAGE.replace("=", "-")
    path = prefix / "bin" / "ucx_perftest"
    if not path.exists():
        if not shutil.which("micromamba"):
            raise BenchError("install micromamba, or name a ucx_perftest with --ucx-perftest")
        print(f"installing {UCX_PACKAGE} in {prefix}", file=sys.stderr)
        capture(["micromamba", "create", "-y", "-p", str(prefix), "-c", "conda-forge", UCX_PACKAGE])
    return path


def common_parser(
    description: str,
    cases: Iterable[Case],
    *,
    rounds: int,
    seconds: float,
    cpus: str,
    ucx: bool = True,
) -> argparse.ArgumentParser:
    """The options of every comparison. `cpus` says what happens without --cpus."""
    names = [case.name for case in cases]
    parser = argparse.ArgumentParser(description=description, epilog=f"Cases: {', '.join(names)}.")
    add = parser.add_argument
    add("--cases", type=names_from(names), default=names, help="such as tag_bw-4K,ucp_get")
    add("--rounds", type=int, default=rounds, help="of each case (default: %(default)s)")
    add("--seconds", type=float, default=seconds, help="of each run (default: %(default)s)")
    add("--cpus", type=cpu_pair, metavar="SERVER,CLIENT", help=f"default: {cpus}")
    add("--ucp", type=program, help="the ucp binary (default: the release build)")
    if ucx:
        installed = f"default: micromamba installs {UCX_PACKAGE} in a cache"
        add("--ucx-perftest", type=program, help=installed)
    return parser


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


def program(text: str) -> Path:
    if not (Path(text).is_file() and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(text)


def explain(error: BenchError) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except BenchError as error:
        status("")
        sys.exit(f"error: {explain(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
