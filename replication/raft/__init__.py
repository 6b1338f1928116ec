"""Raft itself. Nothing here has a socket, a thread or a clock of its own, so the simulation can run it."""
