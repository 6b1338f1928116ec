"""Without the tools that they need, the tests of RocketMQ's clients skip."""

import pytest
from e2e.rocketmq_clients.programs import class_path


@pytest.mark.parametrize(
    ("java", "javac", "old"),
    [('openjdk version "1.8.0_452"', "javac 1.8.0_452", "java"), ('java version "21"', "javac 11.0.27", "javac")],
)
def test_an_old_jdk_is_a_reason_to_skip(tmp_path, monkeypatch, java, javac, old):
    for tool, said in {"java": java, "javac": javac, "mvn": ""}.items():
        (tmp_path / tool).write_text(f"#!/bin/sh\n[ \"$1\" = -version ] && echo '{said}' >&2\n")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(pytest.skip.Exception, match=f"JDK 17 or later, and {old} is older"):
        class_path("4.9.8")
