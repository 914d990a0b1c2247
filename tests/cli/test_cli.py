import json
import os
import re
import subprocess
import sys

import pytest

import madlib
from madlib.cli import main


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def test_json_is_the_librarys_answer(model, checkpoint, clip_path, media, capsys):
    options = ["--audio", str(media / "audio.flac"), "--method", "argmax", "--gamma", "1", "--end", "1.5"]
    assert (
        main(["ask", str(clip_path), "Is it?", "--model", str(checkpoint), "--max-new-tokens", "5", "--json", *options])
        == 0
    )
    printed, expected = (
        json.loads(capsys.readouterr().out),
        model.ask(clip_path, "Is it?", media / "audio.flac", "argmax", 1, 5, end=1.5),
    )
    assert (printed["text"], printed["tokens"]) == (expected.text, expected.tokens)
    assert printed["weights"] == pytest.approx(
        {"av": expected.weights.av, "v": expected.weights.v, "a": expected.weights.a}
    )


def test_the_demo_answers_offline_with_only_the_answer_on_standard_output(tmp_path):
    assert main(["demo", "clip", str(tmp_path / "cat.mp4"), "--see", "cat", "--hear", "cat"]) == 0
    result = run(
        "-m", "madlib", "ask", tmp_path / "cat.mp4", "Do you see a cat?", "--model", "demo", HF_HUB_OFFLINE="1"
    )
    assert (result.returncode, result.stdout) == (0, "Yes\n")
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["Loaded", "Weights:", "Given:", "The"]
    assert "no evidence about the paper's models" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.mp4", "Why?"], "absent.mp4 cannot be opened"),
        (["text.mp4", "Why?"], "text.mp4 is not a media file"),
        (["truncated_faststart.mp4", "Why?"], "truncated"),
        (["h264.mp4", "Why?", "--method", "magic"], "Unknown method 'magic'"),
        (["h264.mp4", "Why?", "--gamma", "high"], "--gamma"),
        (["h264.mp4", "Why?", "--model", "."], "no config.json"),
        (["h264.mp4", "Why?", "--model", "TEXT_MODEL"], "not supported"),
        (["h264.mp4", "Why?"], 'Qwen/Qwen2.5-Omni-7B cannot be loaded: .*hub cannot be reached.* or "demo"'),
    ],
)
def test_a_refusal_is_one_line(media, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(media)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    arguments = [tmp_path if argument == "TEXT_MODEL" else argument for argument in arguments]
    result = run("-m", "madlib", "ask", *arguments, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "hub"))
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert re.match(f"madlib: .*{cause}", line)


def test_importing_help_and_reading_a_clip_need_no_torch(media):
    script = (
        "import sys, contextlib, madlib, madlib.cli, madlib.fusion\n"
        "with contextlib.suppress(SystemExit): madlib.cli.main(['--help'])\n"
        "madlib.read_clip(sys.argv[1]).sound()\n"
        "sys.exit(not {'torch', 'transformers', 'decord', 'madlib.tools'}.isdisjoint(sys.modules))"
    )
    result = run("-c", script, media / "h264.mp4")
    assert (result.returncode, result.stderr) == (0, "")


def test_every_public_name_exists():
    assert [getattr(madlib, name).__name__.removeprefix("madlib.") for name in madlib.__all__] == madlib.__all__


@pytest.mark.parametrize("arguments", [["clip", "--see", "cat"], ["train"]])
def test_demo_commands_overwrite_nothing(tmp_path, arguments):
    (tmp_path / "mine").write_text("precious")
    assert main(["demo", *arguments, str(tmp_path / "mine")]) == 1
    assert (tmp_path / "mine").read_text() == "precious"
