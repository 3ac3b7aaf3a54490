import contextlib
import csv
import io
import json
import shlex
from pathlib import Path

import curves
import numpy as np
import pytest
from helpers import (
    assert_error_line,
    run_main,
)


def write_run(name, returns, seed=1, env_id="Hopper-v4", finished=True, source="a", **flags):
    directory = Path("my runs", name)
    directory.mkdir(parents=True)
    args = {"env_id": env_id, "env_kwargs": {}, "seed": seed, "run_dir": name, "gamma": 0.9, "note": ""} | flags
    (directory / "config.json").write_text(
        json.dumps({"script": "ppo", "args": args, "source_hash": source, "versions": {}})
    )
    rows = [
        {"global_step": 10 * t, "charts/seconds": t, "charts/episodic_return": x, "charts/episodes": t}
        for t, x in enumerate(returns, 1)
    ]
    rows += [{"global_step": 10 * len(returns), "eval/episodic_return": 0}] * finished
    (directory / "metrics.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in rows) + '{"glob' * (not finished)
    )
    return directory


def read_table(flags=""):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run_main("curves", f"'my runs' {flags}") is None
    return output.getvalue().splitlines()[2:]


def test_statistics_by_hand():
    assert curves.compute_iqm(np.array([0, 1, 2, 3, 4, 5, 6, 100])) == 3.5
    assert [curves.compute_t_quantile(n) for n in (1, 4, 30)] == pytest.approx([12.706, 2.776, 2.042], abs=1e-3)


def test_intervals_come_from_seeds():
    for seed in range(1, 6):
        write_run(f"s{seed}", [0, None, seed], seed)
    assert read_table()[0].startswith("| Hopper-v4 | ppo | 5 | 3 ± 1.96 | 3 [")


def test_a_score_weighs_the_last_tenth_by_episodes():
    run = curves.read_run(write_run("a", [100] * 18 + [39, 0]))
    assert curves.compute_score(run, curves.RETURN) == 19


def test_one_seed_gets_no_band():
    run = curves.read_run(write_run("a", [1, 2, 3]))
    assert read_table() == ["| Hopper-v4 | ppo | 1 | 3 | 3 |"]
    axes = curves.draw_curves(curves.group_runs([run]), curves.RETURN, "global_step").axes[0]
    assert not axes.collections
    assert axes.lines[0].get_xydata().tolist() == [[10, 1], [20, 2], [30, 3]]


def test_unlike_runs_are_never_pooled():
    write_run("a", [1])
    write_run("v5", [2], 2, env_id="Hopper-v5")
    write_run("gamma", [3], 3, gamma=0.5)
    write_run("edited", [4], 4, source="b")
    write_run("kwargs", [5], 5, env_kwargs={"x": 1})
    write_run("same seed again", [1])
    assert read_table() == [
        "| Hopper-v4 | ppo gamma=0.5 source=a | 1 | 3 | 3 |",
        "| Hopper-v4 | ppo gamma=0.9 source=a | 1 | 1 | 1 |",
        "| Hopper-v4 | ppo gamma=0.9 source=b | 1 | 4 | 4 |",
        "| Hopper-v4 x=1 | ppo | 1 | 5 | 5 |",
        "| Hopper-v5 | ppo | 1 | 2 | 2 |",
    ]


@pytest.mark.parametrize(("out", "start"), [("a.png", b"\x89PNG"), ("new/a.pdf", b"%PDF"), ("a.svg", b"<?xml")])
@pytest.mark.parametrize("x", ["steps", "seconds"])
def test_unfinished_runs_and_odd_text(out, start, x):
    write_run("whole", range(20), 1, env_id=r"$\bad|x$")
    write_run("part", range(7), 2, env_id=r"$\bad|x$", finished=False)
    write_run("empty", [], 3, env_id=r"$\bad|x$", finished=False)
    assert read_table(f"--out {out} --x {x}") == [r"| $\bad\|x$ | ppo | 1 (+1 unfinished) | 18.5 | 18.5 |"]
    assert Path(out).read_bytes().startswith(start)


def test_an_iqm_interval_needs_five_seeds():
    for seed in range(1, 5):
        write_run(f"s{seed}", [seed], seed)
    assert read_table() == ["| Hopper-v4 | ppo | 4 | 2.5 ± 2.05 | 2.5 |"]


def test_a_metric_of_the_final_evaluation():
    write_run("a", [1, 2])
    assert read_table("--metric eval/episodic_return") == ["| Hopper-v4 | ppo | 1 | 0 | 0 |"]


@pytest.mark.parametrize(
    "resave", [lambda x: b"\xef\xbb\xbf" + x, bytes.strip, lambda x: x.replace(b"\n", b"\r\n\r\n"), lambda x: b"\n" + x]
)
def test_a_resaved_file_gives_the_same_table(resave):
    path = write_run("a", [1, 2, 3]) / "metrics.jsonl"
    path.write_bytes(resave(path.read_bytes()))
    assert read_table() == ["| Hopper-v4 | ppo | 1 | 3 | 3 |"]


@pytest.mark.parametrize("label", ["=1+1", "_private", r"$\bad$", 'a, "b"', "@x"])
def test_a_label_stays_text(label):
    write_run("a", [-1])
    read_table(f"--label {shlex.quote(label)} --csv table.csv --out a.svg")
    (row,) = csv.DictReader(Path("table.csv").read_text().splitlines())
    assert (row["label"], row["mean"], row["iqm_low"]) == ("'" * (label[0] in "=@") + label, "-1.0", "")
    assert f"<!-- {label} -->" in Path("a.svg").read_text()


def test_labels_follow_the_paths_or_else_the_lines(capsys):
    write_run("a", [1], gamma=0.5)
    write_run("b", [2])
    assert [row.split(" | ")[1:4:2] for row in read_table("--label x y")] == [["x", "1"], ["y", "2"]]
    assert run_main("curves", "'my runs/b' 'my runs/a' --label x --label y") is None
    assert "| x | 1 | 2 |" in capsys.readouterr().out
    assert_error_line(run_main("curves", "'my runs' --label x"), "--label", "gamma=0.5")


def test_bad_input():
    directory = write_run("a", [1])
    assert_error_line(run_main("curves", "nowhere"), "nowhere")
    assert_error_line(run_main("curves", "'my runs' --out a.doc"), "a.doc")
    assert_error_line(run_main("curves", "'my runs' --metric loss"), "loss")
    (directory / "config.json").write_text("{")
    assert_error_line(run_main("curves", "'my runs'"), str(directory))
