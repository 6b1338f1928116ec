"""The replicated state machine. It is deterministic: it reads no clock, network or source of randomness."""
