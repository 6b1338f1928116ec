"""Runs real brokers under faults, records what clients see, and judges it. See ../README.md."""
