"""Floating-point operations of Qwen2.5-Omni-7B, counted from its sizes: two for each multiply and add."""

from collections.abc import Iterator

from madlib.distortion import uses_audio, uses_video
from madlib.tools.speed.asking import CACHED_GREEDY, FIVE_PASSES, GREEDY
from madlib.tools.speed.results import Measurement
from madlib.tools.synthetic.qwen_omni import SIZES

SIZE = SIZES["full"]
PAIRS, PAIR_TOKENS, AUDIO_TOKENS = 10, 720, 250  # a 10 s 720p clip
SYSTEM_TOKENS, QUESTION_TOKENS, QUERY_TOKENS = 45, 28, 20
MEDIA_TOKENS = {"av": PAIRS * PAIR_TOKENS + AUDIO_TOKENS, "v": PAIRS * PAIR_TOKENS, "a": AUDIO_TOKENS, "t": 0}
WINDOW_PATCHES, FULL_ATTENTION_EVERY, AUDIO_WINDOW = 64, 8, 100


def flops_section(_: object) -> Iterator[Measurement]:
    rows = {branch: SYSTEM_TOKENS + media for branch, media in MEDIA_TOKENS.items()}
    layers = SIZE.text[2]
    head = 2 * SIZE.text[0] * SIZE.least_vocabulary

    def stock(branch: str, text: int) -> float:
        encoders = (_vision() if uses_video(branch) else 0) + (_audio() if uses_audio(branch) else 0)
        return encoders + layers * _layer(rows[branch] + text, 0) + head * (rows[branch] + text)

    def ours(branches: list[str], questions: int) -> float:
        prefills = sum((layers - 1) * _layer(rows[branch], 0) + _projections(rows[branch]) for branch in branches)
        forwards = [("av", QUESTION_TOKENS + QUERY_TOKENS), *((branch, QUESTION_TOKENS) for branch in branches)]
        return (
            _vision() + _audio() + prefills + questions * sum(layers * _layer(n, rows[b]) + head for b, n in forwards)
        )

    five = stock("av", QUESTION_TOKENS + QUERY_TOKENS) + sum(stock(branch, QUESTION_TOKENS) for branch in rows)
    for count in (1, 3):
        others = {
            FIVE_PASSES: count * five,
            GREEDY: count * stock("av", QUESTION_TOKENS),
            CACHED_GREEDY: ours(["av"], count),
        }
        case = f"10 s 720p, {count} question{'s' if count > 1 else ''}"
        teraflops = ours(list(rows), count) / 1e12
        yield Measurement("flops", case, "TFLOP", teraflops, {name: value / 1e12 for name, value in others.items()})


def _projections(rows: int) -> float:
    """Queries, keys and values."""
    width, _, _, heads = SIZE.text
    return 2 * rows * width * (width + 2 * width * SIZE.key_value_heads / heads)


def _layer(rows: int, cached: int) -> float:
    width, feed_forward, _, _ = SIZE.text
    return _projections(rows) + 2 * rows * width * (width + 3 * feed_forward) + 4 * rows * (cached + rows / 2) * width


def _vision() -> float:
    (width, feed_forward, layers, _) = SIZE.vision
    patches = 4 * PAIR_TOKENS
    full = layers // FULL_ATTENTION_EVERY
    attention = 4 * width * (full * patches + (layers - full) * WINDOW_PATCHES)
    merger = 2 * width * (4 * width + SIZE.text[0])
    return PAIRS * patches * (2 * layers * width * (4 * width + 3 * feed_forward) + attention + merger)


def _audio() -> float:
    width, feed_forward, layers, _ = SIZE.audio
    return 2 * AUDIO_TOKENS * layers * (2 * width * (4 * width + 2 * feed_forward) + 4 * width * AUDIO_WINDOW)
