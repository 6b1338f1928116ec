"""What brokers and clients agree on: frames, requests and replies, batches, errors and limits."""
