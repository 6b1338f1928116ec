"""What every outbox and inbox shares, whichever library reaches the database: their rows, and the relay."""
