"""What the commands read and write: standard streams, tables, message formats and logs."""
