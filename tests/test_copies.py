"""The scripts repeat each other on purpose. This holds the copies in step."""

import ast
import sys
from collections import defaultdict

import pytest
from helpers import (
    ROOT,
    SCRIPTS,
)

EXCEPTIONS = {
    "Args": "each script has its own flags",
    "Agent": "a policy may be Gaussian or categorical, and the critic takes what the algorithm needs",
    "ReplayBuffer": "it holds single transitions, or sequences",
    "compute_loss": "it is the algorithm",
    "update_policy": "it is the algorithm",
    "iterate_policies": "it is the algorithm",
    "backpropagate_action_gradients": "the thesis's scan is on V and in chunks; ours is on Q",
    "CORES": "only SVG compares with a GRU",
    "load_model": "it builds the script's own kind of model",
    "main": "VG-PPO's points the thesis's flags to their script",
    "train": "it is the algorithm's pseudocode",
    "load": "it builds the script's own kind of agent",
}


def list_definitions(script):
    source = (ROOT / f"{script}.py").read_text()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            yield name, "\n".join(source.splitlines()[first - 1 : node.end_lineno])


def test_definitions_with_one_name_have_one_text():
    texts = defaultdict(dict)
    for script in SCRIPTS:
        for name, text in list_definitions(script):
            texts[name].setdefault(text, []).append(script)
    assert {name for name, versions in texts.items() if len(versions) > 1} == EXCEPTIONS.keys(), {
        name: list(versions.values()) for name, versions in texts.items() if len(versions) > 1
    }


@pytest.mark.parametrize("script", [*SCRIPTS, "envs", "stiefel"])
def test_scripts_share_only_envs_and_stiefel(script):
    nodes = list(ast.walk(ast.parse((ROOT / f"{script}.py").read_text())))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
    assert imported & {path.stem for path in ROOT.glob("*.py")} <= {"envs", "stiefel"}
    assert script != "stiefel" or imported == {"torch"}
