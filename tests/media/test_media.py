"""In media/, the upright picture is red, green and blue in three quarters; the fourth shows the time in binary."""

import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from clips import random_audio, random_frames, write_clip, write_wav
from PIL import Image

from madlib import InputError, read_clip

EXPECTED = json.loads((Path(__file__).parents[1] / "media" / "expected.json").read_text())


def tenths_shown(frame):
    height, width, _ = frame.shape
    cells = [frame[int(height * (5 + 2 * (bit // 3)) / 8), int(width * (7 + 2 * (bit % 3)) / 12)] for bit in range(6)]
    return sum(1 << bit for bit, cell in enumerate(cells) if cell.mean() > 128)


def onset(sound):
    return np.argmax(np.abs(sound) > 0.3 * np.abs(sound).max()) / 16000


@pytest.mark.parametrize("name", [name for name, reading in EXPECTED.items() if reading != "error"])
def test_ordinary_files_are_upright_and_aligned(media, name):
    clip, expected = read_clip(media / name), EXPECTED[name]
    assert (clip.has_video, clip.has_audio) == (expected["has_video"], expected["has_audio"])
    assert clip.duration == pytest.approx(expected["duration"], abs=0.01)
    if clip.has_video:
        times = [time for time in (3.3, 0.0, 1.25, 0.7, 0.7) if time < clip.duration]
        frames, height, width = clip.frames(times), expected["height"], expected["width"]
        assert (frames.shape, frames.dtype) == ((len(times), height, width, 3), np.uint8)
        assert [frames[0, height * y // 4, width * x // 4].argmax() for y, x in ((1, 1), (1, 3), (3, 1))] == [0, 1, 2]
        starts = expected.get("frame_times", [index / 10 for index in range(40)])
        shown = [max(start for start in starts if start <= time) + expected.get("first_code", 0) for time in times]
        assert [tenths_shown(frame) for frame in frames] == [round(10 * time) for time in shown]
    if expected["tone_onset"]:
        sound = clip.sound()
        assert (sound.ndim, sound.dtype) == (1, np.float32)
        assert onset(sound) == pytest.approx(expected["tone_onset"], abs=0.01)
        assert np.abs(np.fft.rfft(sound)).argmax() * 16000 / len(sound) == pytest.approx(880, abs=3)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty.mp4", "is empty"),
        ("truncated_faststart.mp4", "is truncated"),
        ("truncated_nomoov.mp4", "truncated"),
        ("text.mp4", "not a media file"),
        ("lfs_pointer.mp4", "Git LFS"),
        ("absent.mp4", "No such file"),
    ],
)
def test_broken_files_are_refused_by_name_and_cause(media, name, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_clip(media / name)


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "audio_late.mp4", "start_10s.mp4", "vfr.mp4", "audio.flac"])
def test_a_window_moves_video_and_audio_together(media, name):
    clip = read_clip(media / name, start=1.2, end=3.2)
    assert (clip.duration, len(clip.sound())) == (pytest.approx(2), 32000)
    assert onset(clip.sound()) == pytest.approx(0.3, abs=0.01)
    if clip.has_video:
        assert tenths_shown(clip.frames([0.8])[0]) == 20


def test_a_window_outside_the_audio_has_none(media):
    assert not read_clip(media / "audio_short.mp4", start=3).has_audio
    assert not read_clip(media / "audio_late.mp4", end=0.5).has_audio


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("closed.mp4", "libx264", {"g": "12"}),
        ("open.mp4", "libx264", {"x264-params": "keyint=12:open-gop=1:scenecut=0:b-adapt=0"}),
        ("open.mkv", "libx264", {"x264-params": "keyint=12:open-gop=1:scenecut=0:b-adapt=0"}),
        ("old.avi", "mpeg4", {"bf": "2"}),
        ("broadcast.ts", "libx264", {"g": "12"}),
        ("raw.h264", "libx264", {}),
    ],
)
def test_seeking_gives_the_frames_that_decoding_in_order_gives(tmp_path, name, codec, options):
    frames = np.stack([np.roll(random_frames(1)[0], shift, axis=1) for shift in range(60)])
    clip = read_clip(write_clip(tmp_path / name, frames, 25, None, codec, "yuv420p", options))
    with av.open(str(clip.path)) as container:
        in_order = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    assert (clip.frame_count, clip.frame_rate) == (60, 25)
    for indices in (list(range(60)), [0, 11, 23, 24, 47, 59], [35]):
        np.testing.assert_array_equal(clip.frames([index / 25 for index in indices]), in_order[indices])


def test_decord_gives_the_same_frames_on_a_plain_file(media):
    pytest.importorskip("decord")
    ours, theirs = (read_clip(media / "h264.mp4", reader=reader) for reader in ("pyav", "decord"))
    assert (theirs.frame_count, theirs.frame_rate) == (ours.frame_count, ours.frame_rate)
    np.testing.assert_array_equal(theirs.frames([0, 1.1, 3.9]), ours.frames([0, 1.1, 3.9]))
    with pytest.raises(InputError, match="decord cannot read"):
        read_clip(media / "av1.mp4", reader="decord")


def test_a_photo_is_turned_by_its_exif(tmp_path):
    [pixels], exif = random_frames(1), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "photo.png", exif=exif)
    np.testing.assert_array_equal(read_clip(tmp_path / "photo.png").frames([0])[0], np.rot90(pixels, -1))


@pytest.mark.parametrize("name", ["-a b.mp4", "12:30 100%d.mp4", "鴨.MP4", "no extension"])
def test_any_file_name_works(media, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(media / "h264.mp4", name)
    assert tenths_shown(read_clip(name).frames([2])[0]) == 20


def test_a_playlist_is_not_followed(media, tmp_path):
    shutil.copy(media / "h264.mp4", tmp_path / "other.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(InputError, match="not a media file"):
        read_clip(tmp_path / "list.mp4")


def test_a_text_file_is_not_a_video(tmp_path):
    (tmp_path / "notes.txt").write_text("Is a dog barking?\n" * 500)
    with pytest.raises(InputError, match="not a media file"):
        read_clip(tmp_path / "notes.txt")


def test_separate_audio_must_be_audio_and_go_with_a_video(media):
    with pytest.raises(InputError, match=r"no_audio\.mp4 has no audio"):
        read_clip(media / "h264.mp4", audio=media / "no_audio.mp4")
    with pytest.raises(InputError, match="has no video"):
        read_clip(media / "audio.flac", audio=media / "mono_16k.wav")


@pytest.mark.parametrize("window", [{"start": -1}, {"start": 2, "end": 2}, {"end": float("nan")}, {"start": "1"}])
def test_a_bad_window_is_refused(media, window):
    with pytest.raises(InputError, match=r"start|end"):
        read_clip(media / "h264.mp4", **window)


def test_a_file_that_changed_after_reading_is_noticed(tmp_path):
    clip = read_clip(write_wav(tmp_path / "sound.wav", random_audio(1)))
    write_wav(clip.path, random_audio(2))
    with pytest.raises(InputError, match="has changed"):
        clip.sound()


@pytest.mark.parametrize(("name", "codec"), [("cut.wav", "pcm_s16le"), ("cut.avi", "pcm_s16le"), ("cut.mp3", "mp3")])
def test_a_file_cut_short_is_refused_whatever_its_format(tmp_path, name, codec):
    with av.open(str(path := tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 16000, layout="mono")
        block = av.AudioFrame.from_ndarray(random_audio(4)[None], "fltp", "mono")
        block.rate, block.pts = 16000, 0
        container.mux([*stream.encode(block), *stream.encode()])
    assert len(read_clip(path).sound()) >= 4 * 16000  # an encoder may pad it
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        read_clip(path)


def test_what_would_be_read_only_in_part_is_refused(media, tmp_path):
    first, second = map(Image.fromarray, random_frames(2))
    first.save(tmp_path / "moving.webp", save_all=True, append_images=[second])
    (tmp_path / "cut.heic").write_bytes((media / "awkward" / "photo.heic").read_bytes()[:-60])
    Image.fromarray(np.full((8, 8), 3.5, np.float32)).save(tmp_path / "depth.tiff")
    causes = {
        "moving.webp": "several images",
        "cut.heic": "cut.heic cannot be read",
        "depth.tiff": "white is unknown",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_clip(tmp_path / name)


def test_limits_are_checked_before_anything_is_decoded(media, monkeypatch):
    monkeypatch.setattr("madlib.media.clip.LONGEST_AUDIO", 1)
    monkeypatch.setattr("madlib.media.video.MOST_PIXELS", 1000)
    with pytest.raises(InputError, match="--start and --end"):
        read_clip(media / "mono_16k.wav").sound()
    assert len(read_clip(media / "mono_16k.wav", end=1).sound()) == 16000
    with pytest.raises(InputError, match="megapixels"):
        read_clip(media / "h264.mp4")


def test_a_file_whose_tags_are_not_utf_8_opens(tmp_path):
    with av.open(str(path := tmp_path / "tagged.mkv"), "w") as container:
        stream = container.add_stream("pcm_s16le", 16000, layout="mono")
        container.metadata["title"] = stream.metadata["title"] = "cafe?"
        block = av.AudioFrame.from_ndarray(random_audio(1)[None], "fltp", "mono")
        block.rate, block.pts = 16000, 0
        container.mux([*stream.encode(block), *stream.encode()])
    assert path.read_bytes().count(b"cafe?") == 2
    path.write_bytes(path.read_bytes().replace(b"cafe?", "café?".encode("latin-1")))
    np.testing.assert_array_equal(read_clip(path).sound(), random_audio(1))
