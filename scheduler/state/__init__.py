"""The replicated state of delays, transactions and expiry. It is deterministic, like `cluster.state`."""
