"""Whether anything that one user does stops the group for the others."""
