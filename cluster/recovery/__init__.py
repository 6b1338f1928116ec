"""Making a new group from a stopped broker's data, or from a backup."""
