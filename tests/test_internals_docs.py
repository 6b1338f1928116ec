"""docs/internals/ is in step with the code."""

import re
from pathlib import Path

import pytest

from tools.format_tables.pages import FOLDER, PAGES

ROOT = Path(__file__).parent.parent
# Text in backquotes that names a Python file or a folder.
CITED_PATH = re.compile(r"`([\w./-]+(?:\.py|/))`")


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (FOLDER / name).read_text(encoding="utf-8") == PAGES[name](), "run: python -m tools.format_tables"


def exists(path, near):
    """A path is from the project's root, or from a folder that the page has named."""
    return any((ROOT / folder / path).exists() for folder in ["", *near])


@pytest.mark.parametrize("page", sorted(FOLDER.glob("*.md")), ids=lambda page: page.name)
def test_every_file_that_a_page_names_exists(page):
    missing = []
    for section in page.read_text(encoding="utf-8").split("\n#"):
        paths = CITED_PATH.findall(section)
        folders = [path for path in paths if path.endswith("/")]
        missing += [path for path in paths if not exists(path, folders)]
    assert missing == []
