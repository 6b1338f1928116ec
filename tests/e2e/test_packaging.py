"""The wheel, built through the sdist and installed away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    # It is built from a copy, since a list of files that an earlier build left behind would hide an omission.
    root = tmp_path_factory.mktemp("packaging")
    leftovers = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist", "*-data", "fault-runs")
    shutil.copytree(CHECKOUT, root / "source", symlinks=True, ignore=leftovers)
    run(sys.executable, "-m", "build", "--outdir", root / "dist", root / "source", cwd=root)
    (wheel,) = (root / "dist").glob("*.whl")
    return wheel


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    source = wheel.parent.parent / "source"
    sources = {
        Path(folder, name).relative_to(source).as_posix()
        for folder, _, names in os.walk(source / "mqcluster", followlinks=True)
        for name in names
    }
    assert {"mqcluster/py.typed", "mqcluster/cli/main.py"} < sources
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


def test_demo_runs_from_the_installed_wheel(wheel, tmp_path):
    prefix, scratch = tmp_path / "venv", tmp_path / "scratch"
    scratch.mkdir()
    venv.create(prefix, with_pip=True, symlinks=True)
    python = prefix / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    # The dependencies are borrowed. A path in a .pth file comes last, and its own .pth files are not read.
    (site_packages,) = prefix.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    env = os.environ | {"PYTHONPATH": "", "TMPDIR": str(scratch)}
    where = run(python, "-c", "import mqcluster.cluster as c; print(c.__file__)", cwd=tmp_path, env=env)
    assert Path(where.strip()).is_relative_to(site_packages)
    assert run(prefix / "bin" / "mqcluster", "demo", cwd=tmp_path, env=env).startswith("OK: all 50,000 orders")
    assert not list(scratch.iterdir())
