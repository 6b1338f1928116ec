"""Every feature through the CLI, trio, asyncio and blocking, at two sizes: python -m benchmarks.sweep."""
