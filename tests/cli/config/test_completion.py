import os
import subprocess
import sys
from pathlib import Path

import pytest

PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def complete(*words, **variables):
    """Load the script as the manual says, and call it as bash does on a Tab."""
    script = 'eval "$(_MQCLUSTER_COMPLETE=bash_source mqcluster)"; COMP_WORDS=(mqcluster "$@"); COMP_CWORD=$#; '
    script += '_mqcluster_completion mqcluster; echo "${COMPREPLY[@]}"'
    environment = os.environ | {"PATH": PATH, **variables}
    return subprocess.run(["bash", "-c", script, "-", *words], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["jo"], "join"),
        (["--v"], "--version"),
        (["schedule", "se"], "set-levels"),
        (["join", "--config", "missing.toml", "--log-format", ""], "text json"),
    ],
)
def test_commands_options_and_choices_complete(words, offered):
    assert complete(*words).stdout.strip() == offered


def test_listing_the_commands_imports_none_of_them():
    result = complete("", PYTHONPROFILEIMPORTTIME="1")
    assert {"join", "produce", "status"} <= set(result.stdout.split())
    assert "click" in result.stderr and "trio" not in result.stderr
