"""How a branch lacks a modality. As in the paper's code, the stream is removed: the branch's prompt omits it."""

BRANCHES = ("av", "v", "a", "t")  # both streams, video only, audio only, the question alone


def sees(branch: str) -> bool:
    return branch in ("av", "v")


def hears(branch: str) -> bool:
    return branch in ("av", "a")


def equivalent_branch(branch: str, has_video: bool, has_audio: bool) -> str:
    """The branch that is really run. Without sound, av is v and a is t; without a picture, av is a and v is t."""
    audio = "a" if hears(branch) and has_audio else ""
    video = "v" if sees(branch) and has_video else ""
    return audio + video or "t"
