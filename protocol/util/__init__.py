"""Small helpers that the client and the broker share."""
