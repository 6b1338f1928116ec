"""The name server, and a broker's registration with it."""
