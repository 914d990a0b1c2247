"""Decoding clips ahead of the model, in processes that can be killed: a thread stuck in a decoder cannot be."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from madlib.common.errors import InputError
from madlib.common.shipped import PACKAGE
from madlib.media.audio import SAMPLE_RATE
from madlib.media.files import ClipSource, FileClip

MOST_DECODERS = 4
SERVE = f"import sys; sys.path.append({str(PACKAGE.parent)!r}); from madlib.media.ahead import serve; serve()"

Job = TypeVar("Job")
Result = TypeVar("Result")


class Decoder:
    """One decoding process. It is killed, and later replaced, if it gives nothing for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._closed = False
        self._process: subprocess.Popen[bytes] | None = None

    def open(self, source: ClipSource) -> FileClip:
        [clip] = self.call(source.media.path, FileClip, source)
        return _RemoteClip(clip, self)

    def call(self, path: Path, function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        """The items that the function yields there, or the one thing that it returns."""
        if self._closed:
            raise InputError("Recording has stopped.")
        if self._process is None or self._process.poll() is not None:
            self.stop()
            # -P keeps a user's av.py out of the way, and its own session keeps Ctrl-C for this process to handle.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        kind, value = "item", None
        try:
            kind, value = self._exchange(path, (function, arguments))
            while kind == "item":
                yield value
                kind, value = self._exchange(path)
        finally:
            if kind == "item":  # the rest of its reply would be taken for the next one
                self.stop()
        if kind == "error":
            raise value

    def close(self) -> None:
        """From any thread: end the call in progress, and refuse any more."""
        self._closed = True
        if process := self._process:
            process.kill()

    def _exchange(self, path: Path, request: object = None) -> tuple[str, Any]:
        process = self._process
        assert process and process.stdin and process.stdout  # noqa: PT018
        watchdog = threading.Timer(self._timeout, process.kill)
        watchdog.start()
        try:
            if request:
                pickle.dump(request, process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            process.wait()
            watchdog.join(0.1)
            fate = "crashed" if watchdog.is_alive() else f"hung for {self._timeout:g} s"
            raise InputError(f"The decoder {fate} on {path}.") from None
        finally:
            watchdog.cancel()

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


class _RemoteClip(FileClip):
    def __init__(self, clip: FileClip, decoder: Decoder) -> None:
        vars(self).update(vars(clip))
        self._clip, self._decoder = clip, decoder

    def iter_frames(self, times: Sequence[float]) -> Iterator[np.ndarray]:
        return self._decoder.call(self.path, self._clip.iter_frames, times)

    def sound(self, rate: int = SAMPLE_RATE) -> np.ndarray:
        [samples] = self._decoder.call((self.source.audio or self.source.media).path, self._clip.sound, rate)
        return samples


def read_ahead(
    jobs: Sequence[Job], read: Callable[[Job, Decoder], Result], timeout: float
) -> Generator[Future[Result], None, None]:
    """Each job's outcome, in order. Only a few are started ahead of the one in hand, which bounds memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = max(min(cores // 2 // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), MOST_DECODERS), 1)
    decoders = [Decoder(timeout) for _ in range(count)]
    idle = SimpleQueue[Decoder]()
    started = deque[Future[Result]]()
    for decoder in decoders:
        idle.put(decoder)

    def work(job: Job) -> Result:
        decoder = idle.get()
        try:
            return read(job, decoder)
        finally:
            idle.put(decoder)

    pool = ThreadPoolExecutor(count, "madlib-read")
    try:
        for job in jobs:
            started.append(pool.submit(work, job))
            if len(started) > count + 1:
                yield started.popleft()
        while started:
            yield started.popleft()
    finally:
        for decoder in decoders:
            decoder.close()
        pool.shutdown(cancel_futures=True)
        for decoder in decoders:
            decoder.stop()


def serve() -> None:
    """The decoding process. Pickle carries messages between our own two processes only; nothing stored is read."""
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # or a library that prints would garble the replies

    def leave_with(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)  # even from inside a decoder that hangs

    threading.Thread(target=leave_with, args=[os.getppid()], daemon=True).start()

    def reply(kind: str, value: object) -> None:
        pickle.dump((kind, value), replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()

    with suppress(EOFError, BrokenPipeError):  # the recording has ended, or was killed
        while True:
            function, arguments = pickle.load(requests)
            try:
                result = function(*arguments)
                for item in result if isinstance(result, Iterator) else [result]:
                    reply("item", item)
            except Exception as error:
                reply("error", error if isinstance(error, InputError) else RuntimeError(repr(error)))
            else:
                reply("end", None)
    os._exit(0)
