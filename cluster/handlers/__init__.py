"""The leader's request handlers. Each checks a request, reads the state or proposes a command, and replies."""
