"""Finding messages by key or id, and tracing what became of them."""
