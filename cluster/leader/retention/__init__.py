"""The leader's side of retention: what is deleted and when, how its space comes back, and whose sends are refused."""
