"""The migrations of the outbox and the inbox."""
