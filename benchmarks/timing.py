"""What the benchmarks share: timing one of our scripts, or a peer, in a process of its own."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "plots")]  # for the benchmarks, which import this file first
Rows = list[dict[str, Any]]
Settings = dict[str, Any]  # by the names in a script's `Args`
LIBRARIES = {"SBX": "sbx", "Stable-Baselines3": "stable_baselines3", "sb3-contrib": "sb3_contrib"}


class Timed(NamedTuple):
    rate: float  # steps a second, without the first iterations
    megabytes: float  # peak memory
    start_up: float = 0.0  # seconds before training begins
    rows: Sequence[Any] = ()


def wait_for_exit(process: subprocess.Popen) -> float:
    """Wait for the process, and return its peak memory in MB."""
    _, status, usage = os.wait4(process.pid, 0)
    if (code := os.waitstatus_to_exitcode(status)) not in (0, 128 + signal.SIGTERM):
        sys.exit(f"error: {shlex.join(process.args)} ended with {code}")  # type: ignore[arg-type]
    return usage.ru_maxrss / 1024


def read_rows(directory: str) -> Rows:
    lines = Path(directory, "metrics.jsonl").read_text().split("\n")[:-1]
    return [row for row in map(json.loads, lines) if "charts/seconds" in row]


def time_script(command: str, should_stop: Callable[[Rows], bool] | None = None, skip: int = 2) -> Timed:
    """Run one of our scripts as a user does, to its end or until `should_stop(rows)`. The rate omits `skip` rows."""
    script, *flags = shlex.split(command)
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        words = [sys.executable, str(ROOT / script), *flags, "--run-dir", directory]
        process = subprocess.Popen(words, stdout=subprocess.PIPE, env=os.environ | {"TQDM_DISABLE": "1"})
        assert process.stdout
        process.stdout.readline()  # the first line names the directory
        start_up = time.perf_counter() - start_time
        while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(1 if should_stop else 0.25)
            if should_stop and should_stop(read_rows(directory)):
                os.kill(process.pid, signal.SIGTERM)
                break
        megabytes, rows = wait_for_exit(process), read_rows(directory)
    steps, seconds = (rows[-1][name] - rows[skip - 1][name] for name in ("global_step", "charts/seconds"))
    return Timed(steps / seconds, megabytes, start_up, rows)


@cache
def read_defaults(script: str) -> Settings:
    """A script's default settings. Importing it here would add torch to the peak memory of every child process."""
    code = f"import dataclasses, json, {script}; print(json.dumps(dataclasses.asdict({script}.Args())))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))


def format_flags(settings: Settings) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings.items())


def time_peer(python: str, peer: str, simulator: str, settings: Settings, *flags: str) -> Timed:
    """Run peer.py, with its `flags`. The rate leaves out the first sixth of the updates."""
    words = [python, str(ROOT / "benchmarks" / "peer.py"), LIBRARIES[peer], simulator, json.dumps(settings), *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as directory:  # MuJoCo writes a log to the working directory
        process = subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=directory, env=environment
        )
        assert process.stdout
        output, megabytes = process.stdout.read(), wait_for_exit(process)
    rows = json.loads(output.splitlines()[-1])
    (first_step, first_time, _), (last_step, last_time, _) = rows[len(rows) // 6], rows[-1]
    return Timed((last_step - first_step) / (last_time - first_time), megabytes, rows=rows)
