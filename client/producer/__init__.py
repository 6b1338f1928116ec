"""Sending: batches, pipelining, transactions and requests."""
