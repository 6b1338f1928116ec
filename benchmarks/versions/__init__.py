"""This version of mqcluster beside another, row by row."""
