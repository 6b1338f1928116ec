"""`client.admin`."""
