"""A server's port, and each connection to it."""
