"""What a model was given of a clip."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Given:
    frame_times: tuple[float, ...] = ()
    frame_size: tuple[int, int] = (0, 0)  # height, width
    video_tokens: int = 0
    audio_seconds: float = 0.0
    audio_tokens: int = 0
    notes: tuple[str, ...] = ()  # each way in which this is less than the whole file by the model's own recipe

    @property
    def streams(self) -> tuple[str, ...]:
        """Those of "video" and "audio" that came from the clip. VideoLLaMA2's stand-in silence does not count."""
        amounts = {"video": len(self.frame_times), "audio": self.audio_seconds}
        return tuple(stream for stream, amount in amounts.items() if amount)

    def __str__(self) -> str:
        video, audio = "no video", "no audio"
        if count := len(self.frame_times):
            height, width = self.frame_size
            video = f"{count} frame{'' if count == 1 else 's'} at {width}x{height} ({self.video_tokens:,} tokens)"
        if self.audio_tokens:
            audio = f"{self.audio_seconds:.1f} s of audio ({self.audio_tokens:,} tokens)"
        return "; ".join([f"{video} and {audio}", *self.notes])
