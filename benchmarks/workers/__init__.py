"""What the worker processes of the `jobs` suite run, and what the measurements share."""
