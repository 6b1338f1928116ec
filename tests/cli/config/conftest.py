import logging
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from mqcluster.cli.commands.join import join


@pytest.fixture
def root_logger(monkeypatch):
    """Undo what a command does to the log."""
    root, level = logging.getLogger(), logging.getLogger().level
    monkeypatch.setattr(root, "handlers", [])
    yield root
    root.setLevel(level)
    logging.captureWarnings(False)


@pytest.fixture
def configure(tmp_path, monkeypatch, root_logger):
    """Run `join` with a file, up to where it would start the broker. Give its settings, status and stderr."""

    def run(name, content, *flags, **variables):
        result = SimpleNamespace(settings=None)

        def serve(settings, until_done, stop_with_stdin):
            result.settings = settings

        monkeypatch.setattr("mqcluster.cli.commands.join.run_broker", dict)
        monkeypatch.setattr("mqcluster.cli.commands.join.serve_until_stopped", serve)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        outcome = CliRunner().invoke(join, ["--config", str(path), *flags], env=variables, catch_exceptions=False)
        result.status, result.said = outcome.exit_code, outcome.stderr
        return result

    return run
