"""Programs for working on mqcluster. They are not installed with it."""
