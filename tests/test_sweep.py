import errno
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
from helpers import (
    FLAGS,
    ROOT,
    assert_error_line,
    import_edited_copy,
    parse_flags,
    read_final_return,
    read_rows,
    run_main,
    run_small,
    start_process,
    wait_until,
)

import sweep

ONE_RUN = "--scripts fma_pg_tabular.py --seeds 1"


def list_directories():
    return sorted(path.parent for path in Path("runs/sweep").glob("*/config.json"))


def test_the_grid_runs_once_and_again_for_an_edited_copy():
    copy = Path("my $(touch x); copy.py")
    copy.write_text((ROOT / "fma_pg_tabular.py").read_text())
    command = (
        f"--scripts '{copy}' --seeds 1 --env-ids CliffWorld,DeepSeaTreasure --vary eta 0.1 0.2 -- --num-iterations 2"
    )
    assert run_main("sweep", command) is None
    first = {directory: read_rows(directory) for directory in list_directories()}
    assert len({logged[-1]["eval/episodic_return"] for logged in first.values()}) == 4
    logs = [path.read_text() for path in sorted(Path("runs/sweep/logs").iterdir())]
    assert run_main("sweep", command) is None
    assert logs == [path.read_text() for path in sorted(Path("runs/sweep/logs").iterdir())]
    copy.write_text(copy.read_text().replace("-100", "-50"))
    assert run_main("sweep", command) is None
    assert len(list_directories()) == 8
    assert all(read_rows(directory) == logged for directory, logged in first.items())
    assert not Path("x").exists()


ENV_SOURCE = """
import gymnasium as gym
from pathlib import Path
from my_constants import REWARD

class Task(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(1)
    initial_state_distrib = __import__("numpy").ones(1)
    P = {0: {0: [(1, 0, REWARD + float(Path(__file__).with_name("bonus.txt").read_text()), True)]}}

gym.register("Task-v0", Task)
"""


def write_env(reward):
    Path("my_task.py").write_text(ENV_SOURCE)
    Path("my_constants.py").write_text(f"REWARD = {reward}")
    Path("bonus.txt").write_text("0.5")
    return "--scripts fma_pg_tabular --env-ids my_task:Task-v0 --seeds 1 2 --workers 1 -- --num-iterations 1"


def test_queued_runs_use_the_code_as_it_was_at_launch_and_an_edit_starts_new_runs(monkeypatch):
    command, start = write_env(1), sweep.Job.start
    with monkeypatch.context() as patch:
        patch.setattr(sweep.Job, "start", lambda job: write_env(2) and start(job))
        assert run_main("sweep", command) is None
    assert [read_final_return(directory) for directory in list_directories()] == [1.5, 1.5]
    assert run_main("sweep", command) is None
    assert sorted(map(read_final_return, list_directories())) == [1.5, 1.5, 2.5, 2.5]


@pytest.mark.parametrize("name", ["envs.py", "stiefel.py", "experts/Hopper-v4/checkpoint.pt"])
def test_an_edit_to_a_dependency_gives_a_new_run_directory(name):
    for file in "sweep.py", "envs.py", "stiefel.py", "sso_imitation.py", "svg_continuous.py":
        shutil.copy(ROOT / file, ".")
    shutil.copytree(ROOT / "experts", "experts")
    script = "svg_continuous" if name == "stiefel.py" else "sso_imitation"
    program = f"import sweep; print(sweep.Job.create({script!r}, [], sweep.Path('out'), '').run_directory)"
    before = subprocess.check_output([sys.executable, "-c", program])
    assert subprocess.check_output([sys.executable, "-c", program]) == before
    Path(name).write_bytes(Path(name).read_bytes() + b"\n")
    assert subprocess.check_output([sys.executable, "-c", program]) != before


def test_flags_that_change_no_result_reuse_finished_runs():
    def get_directory(*flags):
        return sweep.Job.create("a2c", ["--gamma", "0.9", *flags], Path("out"), "").run_directory

    assert get_directory("--track", "--eval-episodes", "3", "--capture-video", "--num_threads=2") == get_directory()
    assert get_directory("--eval-interval", "1") != get_directory()


def test_completion_is_not_inferred_from_the_last_row():
    job = sweep.Job.create("a2c", [], Path("out"), "")
    import_edited_copy("a2c", "my_a2c", ("run.log(losses)", "run.log({'eval/episodic_return': 0.0})"))
    module = sys.modules["my_a2c"]
    args = parse_flags("my_a2c", f"{FLAGS['a2c']} --run-dir {job.run_directory}")
    module.train(args, lambda metrics: True)
    assert not job.is_finished()
    module.train(args)
    assert job.is_finished()
    (job.run_directory / "metrics.jsonl").unlink()
    assert not job.is_finished()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_flock(code, monkeypatch):
    monkeypatch.setattr(sweep.fcntl, "flock", mock.Mock(side_effect=OSError(code, "no flock")))
    assert run_main("sweep", f"{ONE_RUN} -- --num-iterations 2") is None
    assert run_small("fma_pg_tabular", "--run-dir run") is None


def test_slurm_gets_the_users_options_in_arrays_of_at_most_1000(monkeypatch):
    Path("bin").mkdir()
    commands = {"sbatch": 'cp "$1" "batch_$$.sh"; echo "Submitted batch job $$"', "squeue": "", "srun": ""}
    for name, text in commands.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{text}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=":")
    monkeypatch.setenv("PYTHONPATH", "")
    options = "cpus-per-task=4 job-name=mine mem-per-cpu=1G"
    assert_error_line(run_main("sweep", f"--scripts a2c --seeds 1-1002 --slurm {options}"), "1002 of 1002")
    scripts = [path.read_text() for path in Path().glob("batch_*.sh")]
    assert sorted(re.findall(r"--array=0-(\d+)", "".join(scripts))) == ["1", "999"]
    assert set(re.findall(r"#SBATCH --((?:cpus|job|mem)\S*)", scripts[0])) == set(options.split())


def test_a_failed_run_fails_its_slurm_task():
    with pytest.raises(RuntimeError, match="code 1"):
        sweep.SlurmTask()(sweep.Job(("false",), Path("run")))


def test_flags_reach_the_script_as_typed():
    axes = [["anneal_lr", "False"], ["env-kwargs", "a=1 b=2"], ["seed", *sweep.parse_seeds(["1,", "3-4"])]]
    jobs = sweep.create_jobs(axes, ["a2c"], ["--gamma", "0.9"], Path("out"))
    expected = ["--num-threads", "1", "--no-anneal-lr", "--env-kwargs", "a=1 b=2", "--seed", "4", "--gamma", "0.9"]
    assert list(jobs[2].command[2:-2]) == expected
    assert len({job.run_directory for job in jobs}) == 3


def test_failures_are_listed_with_their_logs(capsys):
    assert_error_line(run_main("sweep", f"{ONE_RUN} --vary gamma 0.5 2 -- --num-iterations 2"), "1 of 2 runs failed")
    output = capsys.readouterr().err
    assert "--gamma must be" in output
    assert Path(output.split("log: ")[1].strip()).is_file()
    assert len(list_directories()) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--scripts nothing.py", "nothing.py"),
        (f"{ONE_RUN} --seeds x", "--seeds"),
        (f"{ONE_RUN} --seeds 1-999999999", "limit"),
        (f"{ONE_RUN} --vary eta", "no values"),
        (f"{ONE_RUN} --eta 1", "after --"),
        (f"{ONE_RUN} -- --seed 3", "--seed"),
        (f"{ONE_RUN} -- --run-dir x", "--run-dir"),
        (f"{ONE_RUN} --slurm cpu", "NAME=VALUE"),
    ],
)
def test_bad_input(flags, cause):
    assert_error_line(run_main("sweep", flags), cause)
    assert not list(Path().rglob("config.json"))


def test_a_sweep_killed_at_random_moments_ends_complete():
    command = f"--scripts ppo_continuous --seeds 1-3 --workers 2 -- {FLAGS['ppo_continuous']} --total-timesteps 3200"
    rng = random.Random(0)
    for kill, number in (os.killpg, signal.SIGKILL), (os.kill, signal.SIGINT), (os.kill, signal.SIGKILL):
        process, since = start_process("sweep.py", command), time.time()
        wait_until(
            lambda process=process, since=since: (
                process.poll() is not None
                or any(path.stat().st_mtime > since for path in Path("runs").glob("*/*/metrics.jsonl"))
            )
        )
        time.sleep(rng.uniform(0, 0.2))
        if process.poll() is None:
            kill(process.pid, number)
        process.wait()
        if number == signal.SIGINT:  # no orphan is left; after the last kill there are some, which the sweep waits for
            commands = subprocess.run(["ps", "-eww", "-o", "args"], capture_output=True, text=True, check=True).stdout
            assert f"--run-dir {Path.cwd()}" not in commands
    assert run_main("sweep", command) is None
    assert [[row["global_step"] for row in read_rows(directory)] for directory in list_directories()] == [
        [*range(16, 3201, 16), 3200]
    ] * 3


def test_ctrl_c_while_a_run_starts_stops_that_run(monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    children, start, start_thread = [], sweep.Job.start, threading.Thread.start

    def start_thread_slowly(thread):  # as on a busy machine, where a new thread runs before its parent goes on
        start_thread(thread)
        time.sleep(0.1)

    def start_and_interrupt(job):
        children.append(start(job))
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.2)
        return children[0]

    monkeypatch.setattr(threading.Thread, "start", start_thread_slowly)
    monkeypatch.setattr(sweep.Job, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep.run_locally([sweep.Job(("sleep", "30"), Path("a"))], workers=1)
    assert children[0].poll() == -signal.SIGTERM
