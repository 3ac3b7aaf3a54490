"""The recipes run as printed, and the docs' links lead somewhere."""

import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    ROOT,
)

SECTIONS = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs" / "recipes.md").read_text(), re.MULTILINE))
del SECTIONS["Install it as a package"]  # check_install.sh covers it


@pytest.mark.parametrize("title", SECTIONS)
def test_a_recipe_runs(title, monkeypatch):
    if "dm_control" in title and not importlib.util.find_spec("shimmy"):
        pytest.skip("shimmy is not installed")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, ".")
    shutil.copytree(ROOT / "experts", "experts")
    Path("plots").mkdir()
    shutil.copy(ROOT / "plots" / "curves.py", "plots")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    blocks = re.findall(r"```(python|sh)\n(.*?)```", SECTIONS[title], re.DOTALL)
    assert blocks
    for language, code in blocks:
        if "gym.register" in code:
            Path("my_env.py").write_text(code)
        else:
            command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
            result = subprocess.run(command, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
