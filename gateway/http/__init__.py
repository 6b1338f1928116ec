"""A broker's HTTP port: metrics, health checks and the dashboard."""
