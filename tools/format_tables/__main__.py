"""Writes the generated pages again."""

from tools.format_tables.pages import FOLDER, PAGES

for name, make_page in PAGES.items():
    (FOLDER / name).write_text(make_page(), encoding="utf-8")
