"""A clip is what a player shows and plays, to its end, or it is refused by name and cause."""

import json
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from clips import random_audio, random_frames, write_clip

import madlib
from madlib import InputError, read_clip

FOLDER = Path(__file__).parents[1] / "media" / "awkward"
# A colour is [seconds, share of the width, RGB, tolerance], a fifth of the way down; a tone is [seconds, hertz].
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def pitch(sound, time):
    part = sound[round((time - 0.2) * 16000) : round((time + 0.2) * 16000)]
    assert part.std() > 0.03
    return np.abs(np.fft.rfft(part)).argmax() * 16000 / len(part)


def write_sound(path, channels, codec="pcm_f32le"):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 16000, layout="stereo")
        block = av.AudioFrame.from_ndarray(np.ascontiguousarray(channels, np.float32), "fltp", "stereo")
        block.rate, block.pts = 16000, 0
        container.mux([*stream.encode(block), *stream.encode()])
    return path


@pytest.mark.parametrize("name", [name for name in EXPECTED if name != "joined.ts"])
def test_files_from_bug_reports(media, name):
    clip, expected = read_clip(FOLDER / name), EXPECTED[name]
    assert clip.duration == pytest.approx(expected.get("duration", 0), abs=0.15)  # encoders pad each part
    for time, across, colour, tolerance in expected.get("colours", ()):
        pixel = clip.frames([time])[0, clip.size[0] // 5, int(across * clip.size[1])]
        assert pixel.tolist() == pytest.approx(colour, abs=tolerance)
    for time, hertz in expected.get("tones", ()):
        assert pitch(clip.sound(), time) == pytest.approx(hertz, abs=5)
        assert pitch(read_clip(FOLDER / name, start=time - 0.3).sound(), 0.3) == pytest.approx(hertz, abs=5)
    for times in ([index / 10 for index in range(40)], [0.2, 3.1]) if "frames_of" in expected else ():
        difference = clip.frames(times).astype(int) - read_clip(media / expected["frames_of"]).frames(times)
        assert np.abs(difference).mean(axis=(1, 2, 3)).max() < 3


@pytest.mark.parametrize(
    "options",
    [{}, {"output_ts_offset": "500"}, {"mpegts_start_pid": "768", "mpegts_pmt_start_pid": "1280"}],
    ids=["timestamps restart", "timestamps leap", "other streams"],
)
def test_recordings_joined_end_to_end_are_refused(tmp_path, options):
    first = write_clip(tmp_path / "first.ts", random_frames(20), 10, None, "libx264", "yuv420p")
    with av.open(str(first)) as source, av.open(str(tmp_path / "second.ts"), "w", container_options=options) as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            copy.mux(packet)
    (tmp_path / "both.ts").write_bytes(first.read_bytes() + (tmp_path / "second.ts").read_bytes())
    assert read_clip(tmp_path / "second.ts").duration == 2
    for path in (tmp_path / "both.ts", FOLDER / "joined.ts"):
        with pytest.raises(InputError, match=f"{path.name} is several recordings joined end to end"):
            read_clip(path)


def test_an_mp3_with_lyrics_is_heard_whole(tmp_path):
    plain, lyrics = (FOLDER / "padded.mp3").read_bytes()[:-500], b"LYRICSBEGINLYR00600" + b"la la " * 100
    (tmp_path / "plain.mp3").write_bytes(plain)
    (tmp_path / "sung.mp3").write_bytes(plain + lyrics + b"%06dLYRICS200TAG" % len(lyrics) + bytes(125))
    expected, heard = (read_clip(tmp_path / name).sound() for name in ("plain.mp3", "sung.mp3"))
    np.testing.assert_allclose(heard[:31_000], expected[:31_000], atol=1e-5)


def test_an_mp3_that_has_lost_audio_in_its_middle_is_refused(tmp_path):
    whole = (FOLDER / "padded.mp3").read_bytes()
    (tmp_path / "hole.mp3").write_bytes(whole[:4000] + bytes(3000) + whole[7000:])
    with pytest.raises(InputError, match=r"hole\.mp3 is damaged: its audio just before 0\.\d s"):
        read_clip(tmp_path / "hole.mp3").sound()
    (tmp_path / "twice.mp3").write_bytes(whole * 2)  # with padding between the two
    assert pitch(read_clip(tmp_path / "twice.mp3").sound(), 3.5) == pytest.approx(440, abs=5)


def test_only_channels_that_cancel_are_inverted(tmp_path):
    left, other = random_audio(2), random_audio(2, seed=1)
    wide = other - 0.5 * left
    path = write_sound(tmp_path / "a.wav", [np.tile(left, 3), np.concatenate([wide, -0.9 * left, left])])
    middle = slice(10_000, 22_000)  # polarity is judged for about half a second at a time
    for heard, expected in zip(
        np.split(read_clip(path).sound(), 3), [(left + wide) / 2, 0.95 * left, left], strict=True
    ):
        np.testing.assert_allclose(heard[middle], expected[middle], atol=1e-6)


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libvpx-vp9"), ("a.mkv", "ffv1")])
def test_white_shows_through_a_transparent_video(tmp_path, name, codec):
    pixels = np.zeros((48, 64, 4), np.uint8)
    pixels[:, 32:, 3] = 255
    with av.open(str(tmp_path / name), "w") as container:
        stream = container.add_stream(codec, 10, {"g": "2"})
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = 48, 64, "yuva420p"
        for frame in [*(av.VideoFrame.from_ndarray(pixels, "rgba") for _ in range(6)), None]:
            container.mux(stream.encode(frame))
    shown = read_clip(tmp_path / name).frames([0, 0.5])[:, 10, [10, 50], 0]
    assert shown.ravel().tolist() == pytest.approx([255, 0, 255, 0], abs=3)


@pytest.mark.parametrize("name", ["h264.mp4", "hevc10.mp4", "vp9_opus.webm", "anim.gif"])
def test_sdr_pixels_are_the_decoders_own_even_after_an_hdr_clip(media, name):
    read_clip(FOLDER / "hdr_hlg.mov").frames([0])
    with av.open(str(media / name)) as container:
        expected = next(container.decode(video=0)).to_ndarray(format="rgb24")
    np.testing.assert_array_equal(read_clip(media / name).frames([0])[0], expected)


def test_a_cameras_hdr_photo_is_mapped_as_its_video_is(tmp_path):
    with av.open(str(FOLDER / "hdr_pq.mov")) as container:
        photo = pillow_heif.from_pillow(next(container.decode(video=0)).to_image())
    photo.save(tmp_path / "a.hif", quality=-1, chroma=444, color_primaries=9, transfer_characteristics=16)
    ours, video = (read_clip(path).frames([0])[0, 21, 137] for path in (tmp_path / "a.hif", FOLDER / "hdr_pq.mov"))
    assert ours.tolist() == pytest.approx(video.tolist(), abs=15)


def test_given_says_which_track_was_heard(demo, media, tmp_path):
    path = FOLDER / "two_default_tracks.mkv"
    assert demo.ask(path, "Is it?", max_new_tokens=1).given.notes == ("only audio track 1 of 2",)
    assert demo.ask(path, "Is it?", media / "mono_16k.wav", max_new_tokens=1).given.notes == ()
    (tmp_path / "t.csv").write_text(f"video,question,answer\n{path},Is it?,yes")
    assert (
        "audio track 1 of 2" in madlib.record("table", tmp_path / "t.csv", demo, tmp_path / "run").question(0)["given"]
    )
