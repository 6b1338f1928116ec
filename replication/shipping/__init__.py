"""Shipping a large send's bytes ahead of its log entry, so that small sends can pass it on a slow link."""
