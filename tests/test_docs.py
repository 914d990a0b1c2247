"""The documented examples run."""

import re
import shlex
from pathlib import Path

import pytest

from madlib.cli import main

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_the_examples_that_use_the_demo_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [words[1:] for words in commands if words[0] == "madlib" and "demo" in words]
    assert commands
    assert [main(words) for words in commands] == [0] * len(commands)
    exec("\n".join(blocks(page, "python")), {})


def test_ci_calls_the_readmes_test_command():
    [command] = [line for block in blocks("README.md", "sh") for line in block.splitlines() if "pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text()
