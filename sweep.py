"""Run scripts x tasks x seeds x flag values, on this machine's cores or as a Slurm job array.

    python sweep.py --scripts ppo_continuous.py my_ppo.py --env-ids Hopper-v4 Walker2d-v4 --seeds 1 2 3 4 5 \\
        --vary learning-rate 3e-4 1e-3 -- --total-timesteps 5e5

Flags after `--` go to every run. The runs use a snapshot of the code, taken at launch. A run directory is named after
that code and the flags, so the same command skips finished runs and resumes the others, and an edit starts new ones.
"""

import argparse
import contextlib
import fcntl
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tqdm import tqdm
lazy import submitit

import envs

HERE = Path(__file__).resolve().parent
MAX_RUNS = 10_000
MAX_ARRAY_SIZE = 1000  # Slurm's default limit is 1,001
RESULT_NEUTRAL_FLAGS = set(envs.FREE_FLAGS) - {"eval_interval", "log_info"}  # a finished run is reused despite these


@cache
def take_snapshot(script: Path, env_id: str, output_directory: Path) -> Path:
    """Copy the sources of a run, and link the files beside them, which they may read. Returns the script's copy."""
    paths = envs.find_sources(script, env_id)
    contents = {name: paths[name].read_bytes() for name in sorted(paths)}
    snapshot = output_directory / "code" / envs.compute_hash(repr(contents).encode())
    for name, content in contents.items():
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        if not (snapshot / name).exists() or (snapshot / name).read_bytes() != content:
            envs.write_atomically(snapshot / name, content)
    for copy, directory in {((snapshot / name).parent, path.resolve().parent) for name, path in paths.items()}:
        for sibling in [] if directory.name in ("site-packages", "dist-packages") else directory.glob("[!._]*"):
            if not output_directory.is_relative_to(sibling):
                with contextlib.suppress(OSError):  # it exists, or the file system has no links
                    (copy / sibling.name).symlink_to(sibling)
    return snapshot / script.name


def hash_inputs(paths: Sequence[Path]) -> str:
    return " ".join(envs.compute_hash(path.read_bytes()) for path in paths)


@dataclass(frozen=True)
class Job:
    command: tuple[str, ...]
    run_directory: Path
    inputs: tuple[Path, ...] = ()  # the files that its flags name, such as an expert's checkpoint
    input_hash: str = ""

    @classmethod
    def create(cls, script: str, flags: Sequence[str], output_directory: Path, label: str, threads: str = "1") -> Job:
        """`script` is a file, or the name of one of this project's scripts."""
        path = Path(script).expanduser()
        path = (path if path.is_file() else HERE / f"{script.removesuffix('.py')}.py").resolve()
        if not path.is_file():
            raise envs.RunError(f"there is no script {script}")
        text = path.read_text("utf-8")
        groups = [(flag[2:].replace("-", "_"), values) for flag, *values in envs.group_flags(flags)[1:]]
        groups = [x for x in groups if x[0].removeprefix("no_") not in RESULT_NEUTRAL_FLAGS]
        env_id = "".join(dict(groups).get("env_id") or re.findall(r'env_id: str = "(.*?)"', text)[:1])
        words = [x for _, values in groups for value in values for x in [value, *re.split(r"""[\s=,"']+""", value)]]
        words += [str(path.parent / "experts" / env_id)] * ("    expert:" in text and "expert" not in dict(groups))
        candidates = {os.path.expanduser(word) + suffix for word in words for suffix in ("", "/checkpoint.pt")}
        inputs = tuple(map(Path, sorted(filter(os.path.isfile, candidates))))
        snapshot, input_hash = take_snapshot(path, env_id, output_directory.resolve()), hash_inputs(inputs)
        digest = envs.compute_hash(repr((snapshot.parts[-2:], groups, label, input_hash)).encode())
        name = re.sub(r"[^\w.=-]+", "_", f"{path.stem}__{label}", flags=re.ASCII)[:150]
        directory = output_directory.resolve() / f"{name}__{digest}"
        flags = ["--num-threads", threads] * ("    num_threads:" in text) + [*flags, "--run-dir", str(directory)]
        return cls((sys.executable, str(snapshot), *flags), directory, inputs, input_hash)

    @property
    def log_path(self) -> Path:
        return self.run_directory.parent / "logs" / f"{self.run_directory.name}.log"

    def is_finished(self) -> bool:
        if "--capture-video" in self.command and not (self.run_directory / "evaluation.mp4").exists():
            return False
        with contextlib.suppress(envs.RunError):  # the script reports what is wrong with the directory
            row_count = envs.read_config(self.run_directory).get("completed_rows")
            return row_count is not None and len(envs.read_metrics(self.run_directory)) >= row_count
        return False

    def start(self) -> subprocess.Popen | None:
        """Returns None if the job is running already, as it may be after a sweep was killed."""
        if hash_inputs(self.inputs) != self.input_hash:
            raise envs.RunError(f"{' or '.join(map(str, self.inputs))} changed during the sweep; launch it again")
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.log_path, "ab") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the child inherits the lock, and holds it to its end
            except BlockingIOError:
                return None
            except OSError:  # the file system has no flock; the run directory's own lock still excludes a second writer
                pass
            env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            return subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)


def stop_processes(processes: Sequence[subprocess.Popen]) -> None:
    """Give each a minute to save its checkpoint. A second Ctrl-C ends them at once."""
    try:
        for process in processes:
            process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in processes:
                process.wait(60)
    finally:
        for process in processes:
            process.kill()


def run_locally(jobs: Sequence[Job], workers: int) -> None:
    pending, running = deque(job for job in jobs if not job.is_finished()), list[subprocess.Popen]()

    def start_job(job: Job) -> None:
        if process := job.start():
            return running.append(process)
        pending.append(job)

    starter = ThreadPoolExecutor(1)  # Ctrl-C interrupts only the main thread, so no child starts unrecorded
    starter.submit(lambda: None).result()  # start its thread now: `shutdown` would not join one that is starting
    with tqdm(total=len(jobs), initial=len(jobs) - len(pending), unit="run", disable=None) as bar:
        try:
            while pending or running:
                if pending and len(running) < workers:
                    starter.submit(start_job, pending.popleft()).result()
                time.sleep(0.05)
                for process in [process for process in running if process.poll() is not None]:
                    running.remove(process)
                    bar.update()
                    if bar.disable:
                        print(f"{len(jobs) - len(pending) - len(running)} of {len(jobs)} runs ended", flush=True)
        finally:
            starter.shutdown()
            stop_processes(running)


class SlurmTask:
    """One element of the array. Near the time limit submitit calls `checkpoint`, and then requeues it."""

    processes: Sequence[subprocess.Popen] = ()

    def __call__(self, job: Job) -> None:
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's signal, which must not kill the child
        while not (process := job.start()):
            time.sleep(1)
        self.processes = [process]
        signal.signal(signal.SIGUSR2, handler)
        while process.poll() is None:
            time.sleep(0.2)
        if process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(120)  # pre-empted: if the task ended now, Slurm might count it as complete
        if process.returncode:
            raise RuntimeError(f"the run exited with code {process.returncode}; see {job.log_path}")

    def checkpoint(self, job: Job) -> Any:
        stop_processes(self.processes)
        return submitit.helpers.DelayedSubmission(SlurmTask(), job)


def run_on_slurm(jobs: Sequence[Job], output_directory: Path, options: dict[str, str]) -> None:
    """`options` are sbatch's. It waits for the arrays to leave the queue, and cancels them on Ctrl-C."""
    if not (pending := [job for job in jobs if not job.is_finished()]):
        return
    defaults = {"time": "60", "job_name": "sweep", "cpus_per_task": "1"}
    defaults |= {} if any(name.startswith("mem_per") for name in options) else {"mem": "2G"}
    arrays = []
    try:
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))  # for envs
        executor = submitit.SlurmExecutor(output_directory.resolve() / "logs" / "slurm", max_num_timeout=1000)
        executor.update_parameters(additional_parameters=defaults | options, signal_delay_s=60)
        for batch in itertools.batched(pending, MAX_ARRAY_SIZE, strict=False):
            arrays.append(executor.map_array(SlurmTask(), batch)[0].job_id.split("_")[0])
    except (ImportError, RuntimeError) as error:
        for array in arrays:
            subprocess.run(["scancel", array])
        raise envs.RunError(f"--slurm needs submitit and a working sbatch: {' '.join(str(error).split())}") from error
    print(f"submitted {len(pending)} runs as Slurm job {', '.join(arrays)}", flush=True)
    try:
        with tqdm(total=len(jobs), unit="run", disable=None) as bar:
            while True:
                queue = subprocess.run(["squeue", "--me", "-h", "-o", "%F"], capture_output=True, text=True)
                pending = [job for job in pending if not job.is_finished()]
                bar.update(len(jobs) - len(pending) - bar.n)
                if queue.returncode == 0 and set(arrays).isdisjoint(queue.stdout.split()):
                    return
                time.sleep(10)
    except KeyboardInterrupt:
        subprocess.run(["scancel", *arrays])
        raise


def check_finished(jobs: Sequence[Job]) -> None:
    failed = [job for job in jobs if not job.is_finished()]
    for job in failed:
        text = job.log_path.read_text(errors="replace").strip() if job.log_path.exists() else ""
        reason = text.rpartition("\n")[2] or "no output (on Slurm, see logs/slurm)"
        print(f"failed: {reason}\n   log: {job.log_path}", file=sys.stderr)
    if failed:
        raise envs.RunError(f"{len(failed)} of {len(jobs)} runs failed; the same command tries them again")


def format_flags(name: str, value: str) -> list[str]:
    return {"true": [f"--{name}"], "false": [f"--no-{name}"]}.get(value.lower(), [f"--{name}", value])


def create_jobs(
    axes: list[list[str]], scripts: Sequence[str], fixed: Sequence[str], output_directory: Path, threads: str = "1"
) -> list[Job]:
    """One job for each script and each combination of values. An axis is a flag's name, then its values."""
    names = [name.replace("_", "-") for name, *_ in axes]
    given = [word[2:].split("=")[0].replace("_", "-") for word in fixed if word.startswith("--")]
    for name in [*names, "run-dir"]:
        if [*names, "run-dir", *given].count(name) > 1:
            raise envs.RunError(f"--{name} is set twice (the sweep sets --run-dir, and --seed from --seeds)")
    if empty := [name for name, *values in axes if not values]:
        raise envs.RunError(f"--vary {empty[0]} has no values: write --vary NAME VALUE VALUE ...")
    grid = list(itertools.islice(itertools.product(*(axis[1:] for axis in axes), scripts), MAX_RUNS + 1))
    if len(grid) > MAX_RUNS:
        raise envs.RunError(f"the sweep is over the limit of {MAX_RUNS} runs")
    take_snapshot.cache_clear()
    jobs = []
    for *values, script in grid:
        pairs = list(zip(names, values, strict=False))
        flags = [word for pair in pairs for word in format_flags(*pair)]
        label = "__".join(value if name == "env-id" else f"{name}={value}" for name, value in pairs)
        jobs.append(Job.create(script, [*flags, *fixed], output_directory, label, threads))
    return list(dict.fromkeys(jobs))


def parse_seeds(words: Sequence[str]) -> list[str]:
    """`1 2 3`, `1,2,3` and `1-3` are the same."""
    seeds: list[int] = []
    for word in " ".join(words).replace(",", " ").split():
        if not (match := re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word)) or int(match[2] or match[1]) < int(match[1]):
            raise envs.RunError(f"--seeds takes numbers or ranges such as 1-5, not {word!r}")
        seeds += range(int(match[1]), int(match[2] or match[1]) + 1)[: MAX_RUNS + 1]
    return [str(seed) for seed in seeds]


def run_sweep(words: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False, exit_on_error=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("--scripts", nargs="+", required=True, help="this project's scripts, or your copies")
    parser.add_argument("--env-ids", "--env-id", nargs="+", help="by default, each script's own task")
    parser.add_argument("--seeds", nargs="+", default=["1-5"], help="numbers or ranges; by default 1-5")
    parser.add_argument("--vary", nargs="+", action="append", default=[], help="NAME VALUE ...; a switch: true false")
    parser.add_argument("--out", type=Path, default="runs/sweep", help="by default runs/sweep")
    parser.add_argument("--workers", type=int, default=envs.CORE_COUNT, help="runs at a time; one for each core")
    parser.add_argument("--slurm", nargs="*", metavar="NAME=VALUE", help="use Slurm, with these sbatch options")
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split])
    if args.workers < 1:
        raise envs.RunError("--workers must be at least 1")
    if not all(re.fullmatch(r"[a-z][\w-]*=.+", option) for option in args.slurm or []):
        raise envs.RunError("--slurm takes sbatch options as NAME=VALUE, such as partition=cpu time=30")
    tasks = [["env-id", *filter(None, re.split(r"\s*,\s*", ",".join(args.env_ids)))]] if args.env_ids else []
    options = {name.replace("-", "_"): value for name, value in (option.split("=", 1) for option in args.slurm or [])}
    axes = [*tasks, *args.vary, ["seed", *parse_seeds(args.seeds)]]
    directory = args.out.expanduser()
    jobs = create_jobs(axes, args.scripts, words[split + 1 :], directory, options.get("cpus_per_task", "1"))
    run_locally(jobs, args.workers) if args.slurm is None else run_on_slurm(jobs, directory, options)
    check_finished(jobs)
    print(f"{len(jobs)} runs are complete in {directory}")


def main() -> None:
    for number in filter(lambda x: signal.getsignal(x) != signal.SIG_IGN, (signal.SIGTERM, signal.SIGHUP)):
        signal.signal(number, signal.default_int_handler)  # unless it is ignored, as under nohup
    try:
        run_sweep(sys.argv[1:])
    except (envs.RunError, OSError, argparse.ArgumentError) as error:
        sys.exit(f"error: {error}" + " (flags for the scripts go after --)" * isinstance(error, argparse.ArgumentError))
    except KeyboardInterrupt:
        print("stopped; the same command continues", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
