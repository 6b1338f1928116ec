"""Makes the pages docs/internals/format-*.md from the typed declarations. Run `python -m tools.format_tables`."""
