"""The real wandb, offline, and real videos with no display. Nothing here contacts a host."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import imageio.v2 as imageio
import pytest
from helpers import (
    FLAGS,
    OFFLINE,
    ROOT,
    assert_error_line,
    read_rows,
    run_small,
    start_process,
    wait_until,
)
from wandb.proto.wandb_internal_pb2 import Record


def read_records(file):
    """The records in an offline run's file: blocks of 32 KiB, holding chunks with 7-byte headers."""
    data, at, record = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(record)
            record = b""


def read_history(file):
    rows = filter(None, (record.history.item for record in read_records(file)))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items} for items in rows]


def build_offline_env(tmp_path):
    return OFFLINE | {name: str(tmp_path) for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")}


@pytest.mark.parametrize("script", ["vg_ppo_continuous", "fma_pg_tabular"])
def test_track_logs_every_row(script, tmp_path):
    process = start_process(f"{script}.py", f"{FLAGS[script]} --track --run-dir run", build_offline_env(tmp_path))
    assert process.wait() == 0, process.communicate()[0]
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    for tracked, row in zip(read_history(file), read_rows("run"), strict=True):
        assert {name: x for name, x in row.items() if x is not None}.items() <= tracked.items()


def test_a_resumed_run_tracks_under_its_own_id_and_steps(tmp_path):
    shutil.copytree(ROOT / "tests" / "format_1" / "ppo_continuous", "run")
    process = start_process("ppo_continuous.py", "--track --run-dir run", build_offline_env(tmp_path))
    assert process.wait() == 0, process.communicate()[0]
    (file,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert json.loads(Path("run/config.json").read_text())["run_id"] in file.name
    assert [row["global_step"] for row in read_history(file)] == [48, 64, 64]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_tracked_run_stops_cleanly_and_resumes_as_the_same_wandb_run(number, tmp_path):
    env, metrics = build_offline_env(tmp_path), Path("run/metrics.jsonl")
    flags = "--num-iterations 1500 --track --run-dir run"
    process = start_process("fma_pg_tabular.py", flags, env | {"WANDB_PROJECT": "mine", "WANDB_ENTITY": "team"})
    wait_until(lambda: metrics.exists() and metrics.stat().st_size > 1000)
    os.killpg(process.pid, number)
    assert "Traceback" not in process.communicate()[0]
    assert process.returncode == 128 + number
    for _ in range(2):  # it finishes, and is then evaluated again
        assert start_process("fma_pg_tabular.py", "--run-dir run", env).wait() == 0
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in read_records(file)]
    runs = [(x.run.run_id, x.run.project, x.run.entity) for x in records if x.HasField("run")]
    assert (len(files), {run[1:] for run in runs}, len(set(runs))) == (2, {("mine", "team")}, 1)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 0]


def test_a_wrappers_render_is_recorded_with_no_frame_rate():
    assert run_small("a2c", "--env-id toy_envs:Brightened-v0 --capture-video --run-dir run") is None
    with imageio.get_reader("run/evaluation.mp4") as video:
        assert [frame.mean() for frame in video.iter_data()] == pytest.approx([200] * 3, abs=3)


def test_a_missing_renderer_is_named_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    message = run_small("ppo", "--capture-video")
    assert_error_line(message, "pygame")
    assert "libegl1" not in message
    assert not os.path.exists("runs")


def test_with_no_login_it_says_what_to_do_before_training(tmp_path, monkeypatch):
    for name in "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "NETRC":
        monkeypatch.delenv(name, raising=False)
    process = start_process("ppo_continuous.py", "--track", build_offline_env(tmp_path) | {"WANDB_MODE": "online"})
    assert_error_line(process.communicate()[0].strip(), "wandb login", "WANDB_MODE=offline")
    assert not os.path.exists("runs")


def test_a_finished_run_is_recorded_with_no_display(monkeypatch):
    for name in "DISPLAY", "MUJOCO_GL":
        monkeypatch.delenv(name, raising=False)
    task = "--env-id Hopper-v4 --env-kwargs max_episode_steps=10 width=160 height=120"
    assert run_small("ppo_continuous", f"{task} --run-dir run") is None
    before, process = read_rows("run"), start_process("ppo_continuous.py", "--run-dir run --capture-video")
    output = process.communicate()[0]
    assert read_rows("run") == before
    if "libegl1" in output and not os.environ.get("CI"):  # CI installs it
        pytest.skip("this machine has no EGL")
    assert "Traceback" not in output
    with imageio.get_reader("run/evaluation.mp4") as video:
        frames = list(video.iter_data())
    assert len(frames) == 3
    assert frames[0].mean() > 20
    assert (frames[0] != frames[-1]).any()


def test_the_camera_follows_the_robot(tmp_path):
    (tmp_path / "camera.py").write_text(
        f"""if True:
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        import envs
        with envs.open_camera("Walker2d-v4", {{"width": 160, "height": 120}}, 0) as (env, render):
            env.task.set_state(env.task.init_qpos + ([30] + [0] * 8), env.task.init_qvel)
            frame = render().astype(int)
        print((frame[..., 0] > frame[..., 1] + 20).sum())  # only the robot is reddish
        """
    )
    output = start_process(tmp_path / "camera.py", "").communicate()[0]
    if "libegl1" in output and not os.environ.get("CI"):
        pytest.skip("this machine has no EGL")
    assert int(output) > 50
