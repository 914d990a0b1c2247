"""The documented examples run."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import madlib
from madlib.cli import main
from madlib.cli.arguments import make_parser

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands_in(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines())
    return [
        words[words.index("madlib") + 1 :] for line in lines if "madlib" in (words := shlex.split(line, comments=True))
    ]


@pytest.mark.parametrize(
    "pages",
    [
        "README",
        "docs/usage",
        "docs/your-data docs/run-format",
        "docs/figures",
        "docs/adding-a-model",
        "docs/own-method",
        "docs/successors",
    ],
)
def test_the_examples_that_use_the_demo_run(pages, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pages = [f"{name}.md" for name in pages.split()]
    commands = [words for page in pages for words in commands_in(page) if {"demo", "score"} & set(words)]
    assert commands
    assert [main(words) for words in commands] == [0] * len(commands)
    exec("\n".join(block for page in pages for block in blocks(page, "python")), {})


def test_every_documented_command_parses_and_every_link_leads_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data" / "README.md", *ROOT.glob("docs/*.md")]:
        for words in commands_in(page):
            assert make_parser().parse_args(words).run
        for file, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], (
                page,
                anchor,
            )


def test_ci_calls_the_readmes_test_command():
    [command] = [line for block in blocks("README.md", "sh") for line in block.splitlines() if "pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_api_reference_is_current_and_has_every_public_name():
    reference = runpy.run_path(ROOT / "docs" / "build_api.py")["reference"]()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == reference, "Run python docs/build_api.py"
    assert [name for name in madlib.__all__ if f"### `madlib.{name}`" not in reference] == [
        *("demo", "distortion", "extraction", "fusion", "methods", "report", "runs")  # which are modules
    ]
