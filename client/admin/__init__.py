"""An operator's calls, which programs reach as `client.admin`."""
