"""The lock, and the built wheel away from the checkout."""

import os
import subprocess
import sys
import tomllib
import zipfile
from itertools import chain
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_the_wheel_carries_the_notebooks_and_data_and_reproduces_offline(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    for folder, patterns in (("notebooks", ["*.ipynb"]), ("data", ["published_*.csv", "modality_*.csv", "bench.json"])):
        expected = {path.name for pattern in patterns for path in (ROOT / folder).glob(pattern)}
        assert {path.name for path in (site / "madlib" / folder).iterdir()} >= expected
    assert (site / "madlib" / "demo" / "checkpoint" / "model.safetensors").is_file()

    script = (
        "import sys, madlib.cli; assert 'site' in madlib.__file__; sys.exit(madlib.cli.main(['reproduce', 'cost']))"
    )
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert (tmp_path / "figures" / "demo" / "cost.pdf").is_file()


def test_the_lock_pins_every_dependency_within_its_range_and_names_no_address():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    locked = [Requirement(line) for line in (ROOT / "requirements.lock").read_text().splitlines()]
    assert {(pin.url, *(each.operator for each in pin.specifier)) for pin in locked} == {(None, "==")}
    for wanted in map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values())):
        versions = [
            each.version for pin in locked for each in pin.specifier if pin.name == canonicalize_name(wanted.name)
        ]
        assert versions, wanted
        assert all(version in wanted.specifier for version in versions), wanted


def test_every_documented_install_takes_the_lock():
    lines = [line for name in ("README.md", ".ci/run") for line in (ROOT / name).read_text().splitlines()]
    installs = [line for line in lines if "pip install" in line]
    assert len(installs) == 4
    assert all(" -c requirements.lock" in line for line in installs)
    assert "- --constraint requirements.lock" in (ROOT / "environment.yml").read_text()
