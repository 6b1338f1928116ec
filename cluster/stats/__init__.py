"""The statistics behind the metrics and the dashboard."""
