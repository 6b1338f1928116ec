"""The files in deploy/, as far as they can be checked without a cluster."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def test_the_manifest_fits_the_schemas_of_kubernetes():
    validate = [Path(sys.executable).with_name("kubernetes-validate"), "--strict", ROOT / "deploy/kubernetes.yaml"]
    done = subprocess.run(validate, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count(" passed ") == 3, done.stdout + done.stderr


def test_the_image_is_built_from_every_package():
    included = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    assert {f"!{path.name}" for path in (ROOT / "mqcluster").iterdir() if path.is_symlink()} < set(included)


def test_the_pods_start_roll_and_recover_at_changing_addresses(tmp_path):
    # With its own process ids, nothing outlives it.
    unshare = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("ip") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("it needs iproute2, and leave to make namespaces")
    command = [*unshare, sys.executable, Path(__file__).with_name("pods.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    shutil.rmtree(tmp_path)
    assert done.stdout == "first\nsecond\n", done.stderr
