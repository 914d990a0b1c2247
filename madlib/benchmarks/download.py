"""Fetching and unpacking the benchmarks that the Hugging Face hub hosts."""

import hashlib
import shutil
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout
from huggingface_hub import DatasetCard, HfApi, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, disable_progress_bars
from tqdm.auto import tqdm

from madlib.benchmarks import QuestionSet, find_benchmark, read_benchmark
from madlib.common.errors import InputError
from madlib.common.hub import HUB_ERRORS, hub_reason


def download(name: str, folder: Path, agree: Callable[[str], bool]) -> QuestionSet:
    """Fetch and unpack a benchmark, or resume doing so. `agree` is first shown the size and the licence."""
    benchmark = find_benchmark(name)
    if not benchmark.hub:
        steps = benchmark.manual_steps.format(folder=folder) or "It has no data of its own."
        raise InputError(f"{benchmark.title} cannot be downloaded by a program. {steps} {benchmark.terms}")
    try:
        commit = HfApi().dataset_info(benchmark.hub).sha
        listing = HfApi().list_repo_tree(benchmark.hub, repo_type="dataset", revision=commit, recursive=True)
        files = [file for file in listing if isinstance(file, RepoFile)]
        wanted = [file for file in files if not (folder / file.path).exists()]
        for file in wanted:
            _inside(folder, file.path, benchmark.hub)
        size = sum(file.size - _bytes_fetched(folder, file) for file in wanted)
        folder.mkdir(parents=True, exist_ok=True)
        notice = (
            f"{benchmark.title}: {tqdm.format_sizeof(size, 'B')} to download, and about as much again to unpack; "
            f"{tqdm.format_sizeof(shutil.disk_usage(folder).free, 'B')} is free.\n"
            f"Licence: {_licence(benchmark.hub)}; see https://huggingface.co/datasets/{benchmark.hub}. "
            f"{benchmark.terms}"
        )
        if not agree(notice.strip()):
            raise InputError("Nothing was downloaded.")
        with FileLock(folder / ".download.lock", blocking=False):
            for file in wanted:
                _fetch(hf_hub_url(benchmark.hub, file.path, repo_type="dataset", revision=commit), folder, file)
    except Timeout:
        raise InputError(f"Another process is downloading into {folder}.") from None
    except HUB_ERRORS as error:
        reason = hub_reason(error)
        raise InputError(f"{benchmark.hub} cannot be downloaded: {reason}. The same command resumes.") from error
    for file in files:
        if file.path.endswith(".zip"):
            unpack(folder / file.path)
    return read_benchmark(name, folder)


def _fetch(url: str, folder: Path, file: RepoFile) -> None:
    """Download one file. The hub's own functions would discard one that was cut short."""
    partial = _partial(folder, file)
    fetched = _bytes_fetched(folder, file)
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("r+b" if fetched else "wb") as contents:
        contents.seek(fetched)
        headers = build_hf_headers()
        http_get(
            url, contents, resume_size=fetched, headers=headers, expected_size=file.size, displayed_filename=file.path
        )
    if file.lfs:
        with partial.open("rb") as contents:
            checksum = hashlib.file_digest(contents, "sha256").hexdigest()
        if checksum != file.lfs.sha256:
            partial.unlink()
            raise InputError(f"{file.path} arrived damaged. The same command fetches it again.")
    partial.replace(folder / file.path)


def _partial(folder: Path, file: RepoFile) -> Path:
    """Where a file is kept until it is whole. The name has its hash, so that two versions are never joined."""
    return (folder / file.path).with_name(f".{file.blob_id}.partial")


def _bytes_fetched(folder: Path, file: RepoFile) -> int:
    partial = _partial(folder, file)
    return partial.stat().st_size if partial.exists() and partial.stat().st_size <= file.size else 0


def _inside(folder: Path, name: str, source: object) -> Path:
    if not (target := (folder / name).resolve()).is_relative_to(folder.resolve()):
        raise InputError(f"{source} is refused: {name} would land outside its folder.")
    return target


def unpack(archive: Path) -> None:
    """Unzip into the archive's own folder. A file appears only when it is whole, and none is overwritten."""
    folder = archive.parent.resolve()
    try:
        with zipfile.ZipFile(archive) as zipped, TemporaryDirectory(prefix=".unpacking-", dir=folder) as scratch:
            members = [m for m in zipped.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX/")]
            targets = [_inside(folder, member.filename, archive) for member in members]
            for member, target in zip(tqdm(members, desc=archive.name, unit="file"), targets, strict=True):
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    Path(zipped.extract(member, scratch)).replace(target)
    except zipfile.BadZipFile as error:
        raise InputError(f"{archive} is damaged ({error}). Delete it and download again.") from None


def _licence(repository: str) -> str:
    with suppress(*HUB_ERRORS, ValueError), disable_progress_bars():
        if stated := DatasetCard.load(repository).data.get("license"):
            return str(stated)
    return "none is named on its dataset card"
