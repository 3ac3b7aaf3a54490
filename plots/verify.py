"""Check that the code still gives the results in data/runs.jsonl, at a small part of the cost of --rerun.

For each version of a script that gave some of them, it trains the shortest run again and compares the two exactly.
That needs the library versions in requirements.txt, and the kind of CPU that the summaries name.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import curves
import experiment

import envs
import sweep


def select_shortest_runs(summaries: list[experiment.Summary]) -> list[experiment.Summary]:
    """One run for each source hash. Runs that start from another run's directory are left out."""
    independent = [run for run in summaries if "-from " not in run["command"]]
    return [*{run["source"]: run for run in sorted(independent, key=lambda run: -run["seconds"])}.values()]


def compare_runs(stored_runs: list[experiment.Summary]) -> list[bool]:
    """Whether each run, trained again, has the stored learning curve and final return."""
    with tempfile.TemporaryDirectory() as directory:
        jobs = [experiment.create_job(run["command"], run["seed"], Path(directory)) for run in stored_runs]
        sweep.run_locally(jobs, envs.CORE_COUNT)
        sweep.check_finished(jobs)
        new_runs = [experiment.summarize_run("", job.run_directory) for job in jobs]
    pairs = zip(stored_runs, new_runs, strict=True)
    return [all(stored[name] == new[name] for name in (curves.RETURN, "final")) for stored, new in pairs]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    runs = select_shortest_runs([*experiment.update_summaries().values()])
    matches = compare_runs(runs)
    for run, is_equal in zip(runs, matches, strict=True):
        print("equal  " if is_equal else "differs", run["source"], run["command"], "--seed", run["seed"])
    sys.exit(not all(matches))


if __name__ == "__main__":
    main()
