"""`madlib download` against a stand-in for the hub, served on this machine."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

from madlib import InputError
from madlib.benchmarks.download import unpack
from madlib.cli import main

COMMIT = "c" * 40


def zipped(files):
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return contents.getvalue()


@pytest.fixture
def hub(data):
    """Serves the demo's CMM as the real one is laid out, and lists the files that were fetched."""
    media = {str(path.relative_to(data / "cmm")): path.read_bytes() for path in (data / "cmm").rglob("*.[mw]*")}
    files = {
        "README.md": b"---\nlicense: invented-1.0\n---\n",
        "all_data_final_reorg.json": (data / "cmm" / "all_data_final_reorg.json").read_bytes(),
        "reorg_raw_files.zip": zipped(media),
    }
    listing = [
        {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
        for name, body in files.items()
    ]
    archive = files["reorg_raw_files.zip"]
    listing[-1]["lfs"] = {"size": len(archive), "oid": hashlib.sha256(archive).hexdigest(), "pointerSize": 1}
    about = {"id": "DAMO-NLP-SG/CMM", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    fetched, outage = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = unquote(urlparse(self.path).path)
            name = path.rpartition("/")[2]
            body = files.get(name) or json.dumps(listing if "/tree/" in path else about).encode()
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
            body = body[start:]
            self.send_response(404 if "DAMO-NLP-SG/CMM" not in path else 206 if start else 200)
            headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
            for header, value in headers.items():
                self.send_header(header, str(value))
            self.end_headers()
            return name, body

        def do_GET(self):
            name, body = self.do_HEAD()
            if outage.is_set() and name.endswith(".zip"):  # half of it arrives, and then nothing more
                body = body[: max(len(body) - len(archive) // 2, 0)]
            fetched.append((name, len(body)))
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", fetched, outage
        server.shutdown()


def download(address, name, folder):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": address, "HF_HOME": str(folder.parent / "home"), "NO_PROXY": "127.0.0.1"}
    # The hub's client writes 10 MB at a time, and waits between its retries.
    program = (
        "import sys, time, huggingface_hub.constants, madlib.cli; time.sleep = lambda seconds: None; "
        "huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE = 1000; sys.exit(madlib.cli.main())"
    )
    command = [sys.executable, "-c", program, "download", name, str(folder)]
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def test_a_download_states_size_and_licence_first_and_is_ready_to_read(hub, tmp_path):
    address, fetched, _ = hub
    result = download(address, "cmm", tmp_path / "cmm")
    assert result.returncode == 0, result.stderr
    size, licence, *_, last = result.stderr.splitlines()
    assert "B to download" in size
    assert "invented-1.0" in licence
    assert "forbid redistribution" in licence
    assert "24 questions" in last

    repaired = next((tmp_path / "cmm").rglob("*.mp4"))
    repaired.write_text("the user's own repair")
    assert download(address, "cmm", tmp_path / "cmm").returncode == 0
    assert (sum(name.endswith(".zip") for name, _ in fetched), repaired.read_text()) == (1, "the user's own repair")


def test_a_lost_connection_is_a_message_and_the_download_resumes(hub, tmp_path):
    address, fetched, outage = hub
    outage.set()
    result = download(address, "cmm", tmp_path / "cmm")
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "connection to the hub failed" in result.stderr.splitlines()[-1]
    outage.clear()
    fetched.clear()
    assert download(address, "cmm", tmp_path / "cmm").returncode == 0
    assert (
        0.5 <= dict(fetched)["reorg_raw_files.zip"] / (tmp_path / "cmm" / "reorg_raw_files.zip").stat().st_size < 0.51
    )


def test_a_partial_file_that_was_damaged_is_not_accepted(hub, tmp_path):
    address, _, outage = hub
    outage.set()
    download(address, "cmm", tmp_path / "cmm")
    outage.clear()
    next((tmp_path / "cmm").glob(".*.partial")).write_bytes(b"damage")
    assert "arrived damaged" in download(address, "cmm", tmp_path / "cmm").stderr
    assert download(address, "cmm", tmp_path / "cmm").returncode == 0


def test_a_refusal_by_the_hub_is_one_line(hub, tmp_path):
    result = download(hub[0], "video-mme", tmp_path / "video-mme")
    [line] = result.stderr.splitlines()
    assert (result.returncode, "lmms-eval/Video-MME cannot be downloaded" in line) == (1, True)


@pytest.mark.parametrize("name", ["avhbench", "music-avqa"])
def test_the_others_get_manual_steps(name, tmp_path, capsys):
    assert main(["download", name, str(tmp_path / name)]) == 1
    assert {"avhbench": "two Google Drive links", "music-avqa": "Google Drive"}[name] in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../outside", "ABSOLUTE", "link/outside"])
def test_an_archive_unpacks_only_inside_its_folder(tmp_path, name):
    (folder := tmp_path / "data").mkdir()
    (folder / "link").symlink_to(tmp_path)
    (folder / "a.zip").write_bytes(zipped({"fine": "x", name.replace("ABSOLUTE", str(tmp_path / "outside")): "x"}))
    with pytest.raises(InputError, match="outside its folder"):
        unpack(folder / "a.zip")
    assert list(tmp_path.iterdir()) == [folder]
