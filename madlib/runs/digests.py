"""Telling clips, questions and checkpoints apart by their contents."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from madlib.common.saving import replacing

MODEL_FILES = (".json", ".jinja", ".safetensors", ".bin", ".model", ".txt")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def question_key(question: Mapping[str, Any]) -> str:
    """A digest of what the model is asked. It leaves out the id and the label, so editing those costs nothing."""
    return digest(question["clip"], question["prompt"], question["max_tokens"])


class FileDigests:
    """SHA-256 of files, cached by size and time of change so that resuming does not read them again."""

    def __init__(self, memory: Path | None = None) -> None:
        self._memory = memory
        self._known = dict[str, str]()
        with suppress(FileNotFoundError, AttributeError, ValueError, RecursionError):  # it is only a cache
            stored = json.loads(memory.read_bytes()) if memory else {}
            self._known = {stamp: value for stamp, value in stored.items() if re.fullmatch("[0-9a-f]{64}", str(value))}

    def of_files(self, paths: Iterable[Path]) -> dict[Path, str]:
        """The digest of each file that can be read."""
        stamps = {path: _stamp(path) for path in paths}
        if new := {path: stamp for path, stamp in stamps.items() if stamp not in self._known}:
            with ThreadPoolExecutor(4) as pool:
                hashes = tqdm(pool.map(_hash, new, new.values()), "Identifying files", len(new), leave=False, delay=2)
                self._known |= {stamp: value for value, stamp in zip(hashes, new.values(), strict=True) if value}
        if new and self._memory:
            with replacing(self._memory) as file:
                file.write(json.dumps(self._known).encode())
        return {path: self._known[stamp] for path, stamp in stamps.items() if stamp in self._known}

    def of_checkpoint(self, folder: Path) -> str:
        files = sorted(path for path in folder.iterdir() if path.suffix in MODEL_FILES and path.is_file())
        return digest(*((path.name, value) for path, value in self.of_files(files).items()))


def _stamp(path: Path) -> str:
    status = path.stat()
    return digest(str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _hash(path: Path, stamp: str) -> str | None:
    with suppress(OSError):
        return _hash_once(path, stamp)
    return None


@lru_cache(maxsize=2**14)  # so that the runs of one study read a checkpoint once
def _hash_once(path: Path, stamp: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
