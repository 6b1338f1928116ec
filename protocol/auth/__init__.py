"""What a caller proves itself with."""
