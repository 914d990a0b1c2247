"""The readers of published formats, and the answer parser."""

import json
import shutil
from collections import Counter

import pytest
from benchmark_files import write_omnibench

from madlib import InputError
from madlib.benchmarks import read_benchmark
from madlib.benchmarks.question import split_options
from madlib.demo.wordings import KINDS, wordings
from madlib.demo.world import COLOURS, THINGS
from madlib.options import LETTER_INSTRUCTION, PHRASE_INSTRUCTION, YES_NO_INSTRUCTION


@pytest.mark.parametrize(
    "written",
    [
        ["x y", "z"],
        ["A. x y", "B. z"],
        "['x y', 'z']",
        '["A. x y", "B. z"]',
        "A. x y B. z",
        "(A) x y\n(B) z",
        "x y | z",
    ],
)
def test_options_however_they_arrive(written):
    assert split_options(written) == ["x y", "z"]


def test_cmm(data):
    found = read_benchmark("cmm", data / "cmm")
    found.check_media()
    rows = json.loads((data / "cmm" / "all_data_final_reorg.json").read_text())
    assert Counter(question.group for question in found.questions) == {"visual": 8, "audio": 8, "language": 8}
    assert [(q.video, q.audio, q.prompt, q.label) for q in found.questions] == [
        (row["video_path"], row["audio_path"], row["question"] + YES_NO_INSTRUCTION, row["answer"]) for row in rows
    ]


def test_cmms_other_category_is_read_when_asked_for(data, tmp_path):
    rows = json.loads((data / "cmm" / "all_data_final_reorg.json").read_text())
    rows.append(rows[0] | {"sub_category": "audio-language", "video_path": None})
    (tmp_path / "all_data_final_reorg.json").write_text(json.dumps(rows))
    assert len(read_benchmark("cmm", tmp_path).questions) == 24
    [heard] = read_benchmark("cmm", tmp_path, ["audio-language"]).questions
    assert (heard.id, heard.video, heard.audio) == ("24", rows[0]["audio_path"], None)
    with pytest.raises(InputError, match=r"no group 'sound'.*audio-language"):
        read_benchmark("cmm", tmp_path, ["sound"])


def test_avhbench(data):
    default, every = (read_benchmark("avhbench", data / "avhbench", groups).questions for groups in (None, ["all"]))
    assert Counter(question.group for question in default) == {"video-driven": 16, "audio-driven": 8}
    assert (default[0].video, default[0].label) == ("videos/00000.mp4", "yes")
    caption = next(question for question in every if question.group == "captioning")
    assert (caption.form, caption.max_tokens > 1, YES_NO_INSTRUCTION in caption.prompt) == ("free", True, False)


@pytest.mark.parametrize("name", ["video-mme", "worldsense"])
def test_multiple_choice_formats(data, name):
    found = read_benchmark(name, data / name)
    found.check_media()
    for question in found.questions:
        _, *options, instruction = question.prompt.split("\n")
        assert [option[:3] for option in options] == ["A. ", "B. ", "C. ", "D. "]
        assert {option[3:] for option in options} <= {*THINGS, *COLOURS}
        assert ("\n" + instruction, question.label in question.choices) == (LETTER_INSTRUCTION, True)
    assert len({question.id for question in found.questions}) == 3 * len(found.files)


@pytest.mark.parametrize("embedded", [False, True], ids=["GitHub", "hub"])
def test_omnibench(tmp_path, embedded):
    found = read_benchmark("omnibench", write_omnibench(tmp_path, embedded))
    found.check_media()
    assert [(q.id, q.video, q.audio, q.label) for q in found.questions] == [
        ("0", "mm_data/image/0.png", "mm_data/audio/0.m4a", "B"),
        ("1", "mm_data/image/1.png", "mm_data/audio/1.m4a", "C"),
    ]
    assert found.questions[1].prompt == "Which?\nA. red\nB. blue\nC. green\nD. brown" + LETTER_INSTRUCTION


@pytest.mark.parametrize("answer", ["Something else entirely", "7"])
def test_an_omnibench_answer_that_is_no_option_costs_only_its_question(tmp_path, caplog, answer):
    [path] = write_omnibench(tmp_path).rglob("*.jsonl")
    path.write_text(path.read_text().replace("Green ", answer))
    assert [question.label for question in read_benchmark("omnibench", tmp_path).questions] == ["B", None]
    assert "question 1 is not scored" in caplog.text


def test_music_avqa(data):
    found = read_benchmark("music-avqa", data / "music-avqa")
    found.check_media()
    assert [question.id for question in found.questions] == ["7", "8", "8#2"]
    assert found.questions[1].prompt == "What is left of the slide whistle?" + PHRASE_INSTRUCTION
    assert found.questions[1].choices == ("more than ten", "steel_drum", "two")


def test_the_demo_benchmarks_use_no_trained_wording(data):
    trained = {
        wording.format(thing=thing, sounding=about.sounding, colour=colour)
        for kind in KINDS
        for wording in wordings(kind, held_out=False)
        for thing, about in THINGS.items()
        for colour in COLOURS
    }
    for name in ("cmm", "avhbench", "video-mme", "worldsense"):
        questions = read_benchmark(name, data / name, ["all"]).questions
        assert not trained & {q.prompt.removesuffix(YES_NO_INSTRUCTION).split("\n")[0] for q in questions}


def test_missing_media_is_listed(data, tmp_path):
    folder = shutil.copytree(data / "avhbench", tmp_path / "copy")
    for name in ("00002", "00005"):
        (folder / "videos" / f"{name}.mp4").unlink()
    with pytest.raises(InputError, match=r"2 of 8 media files .*videos/00002\.mp4, videos/00005\.mp4"):
        read_benchmark("avhbench", folder).check_media()


def test_a_file_is_found_wherever_it_was_unpacked_but_never_guessed(data, tmp_path):
    folder = shutil.copytree(data / "worldsense", tmp_path / "outer" / "inner")
    (folder / "videos").rename(folder / "part 1")
    read_benchmark("worldsense", tmp_path).check_media()
    shutil.copytree(folder / "part 1", folder / "part 2")
    with pytest.raises(InputError, match=r"could be .*part 1.* or .*part 2"):
        read_benchmark("worldsense", tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "no questions"),
        ('[{"video_id": "1",\n"task"', "line 2: this is not valid JSON"),
        ('[{"video_id": "1", "task": "AV Matching", "text": "Is it?"}]', "row 1: there is no 'label'"),
        ('[{"video_id": "1", "task": "AV Matching", "text": "Is it?", "label": "Maybe"}]', "neither yes nor no"),
        ('[{"video_id": "1", "task": "AV Matching", "text": "Is it?", "label": "No"}]', "choose from matching"),
        ("[3]", "row 1"),
    ],
)
def test_a_bad_annotation_file_is_named(tmp_path, text, cause):
    (tmp_path / "QA.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_benchmark("avhbench", tmp_path)


def test_another_benchmarks_folder_is_refused(data):
    with pytest.raises(InputError, match=r"does not hold CMM: there is no all_data_final_reorg\.json"):
        read_benchmark("cmm", data / "avhbench")
