"""Users, their rights, and the cluster's certificates."""
