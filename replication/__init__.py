"""The replicated log: Raft, the node that drives it, bootstrapping, snapshots and repair."""
