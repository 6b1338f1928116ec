"""What the manual shows is what runs."""

import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from mqcluster.cli.main import main

ROOT = Path(__file__).parent.parent
FOLDERS_WITH_PAGES = ["docs", "benchmarks", "jepsen-style-tests", "tests"]
PAGES = sorted([*ROOT.glob("*.md"), *(page for name in FOLDERS_WITH_PAGES for page in (ROOT / name).rglob("*.md"))])


def first_python_block(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)  # a comment is no heading
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def commands(command=main, name=""):
    if not isinstance(command, click.Group):
        yield pytest.param(name, command, id=name)
        return
    for word in command.list_commands(None):
        yield from commands(command.get_command(None, word), f"{name} {word}".strip())


@pytest.mark.parametrize(("name", "command"), list(commands()))
def test_the_cli_reference_has_every_command_and_long_option(name, command):
    _index, conventions, *sections = (ROOT / "docs/reference/cli.md").read_text().split("\n## ")
    about = [section for section in sections if re.search(rf"(`|mqcluster ){name}[`\s]", section)]
    assert about, f"no section of docs/reference/cli.md is about `{name}`"
    named = set(re.findall(r"--[a-z][a-z-]*", " ".join([conventions, *about])))
    if name == "join":  # its settings are listed as keys
        settings = (ROOT / "docs/reference/configuration.md").read_text()
        named |= {f"--{key}" for key in re.findall(r"`([a-z-]+)`", settings)}
    assert {option for param in command.params for option in param.opts if option.startswith("--")} - named == set()


def test_the_testing_page_passes_in_a_project_that_has_only_installed_the_package(tmp_path):
    (tmp_path / "test_page.py").write_text(first_python_block("docs/reference/testing.md"))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout
