"""Connections: addresses, frames, the handshake and TLS."""
