"""Installing the peers' published packages into the cache. Nothing is fetched twice."""

import shutil
import subprocess

from benchmarks.bench import CACHE_DIR, BenchError

_POM = (
    "<project><modelVersion>4.0.0</modelVersion><groupId>bench</groupId><artifactId>bench</artifactId>"
    "<version>0</version><dependencies>{}</dependencies></project>"
)
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def run_tool(*command, **options):
    if shutil.which(command[0]) is None:
        raise BenchError(f"this peer needs `{command[0]}`. Install it, or leave the peer out.")
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False, **options)
    if done.returncode:
        raise BenchError(f"`{command[0]}` failed: {done.stdout[-1500:].strip()}")


def from_maven(name, *coordinates):
    """Return a class path with each group:artifact:version, and all that they need."""
    home = CACHE_DIR / name
    pom = home / "pom.xml"
    installed = home / "installed.xml"
    wanted = _POM.format("".join(_DEPENDENCY.format(*coordinate.split(":")) for coordinate in coordinates))
    if not installed.exists() or installed.read_text() != wanted:
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(parents=True)
        pom.write_text(wanted)
        run_tool("mvn", "-B", "-q", "-f", pom, "dependency:copy-dependencies", "-DoutputDirectory=lib")
        pom.rename(installed)
    return f"{home}/lib/*"


def from_conda_forge(package, version):
    """Return the directory that has the package's programs."""
    home = CACHE_DIR / f"{package}-{version}"
    if not (home / "bin" / package).exists():
        run_tool("micromamba", "create", "-q", "-y", "-p", home, "-c", "conda-forge", f"{package}={version}")
    return home / "bin"
