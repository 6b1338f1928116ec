"""What only the leader does and remembers. None of it is replicated, and all of it lasts one term."""
