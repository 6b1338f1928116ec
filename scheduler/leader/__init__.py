"""The leader's duties: releasing due messages, checking back on transactions, and expiring rows."""
