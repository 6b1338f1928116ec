"""OpenTelemetry traces that run from a send to its handler. Nothing is traced, or slowed, until `instrument` is called.

It needs OpenTelemetry's API: install mqcluster with its `tracing` extra.
"""

try:
    import opentelemetry.trace  # noqa: F401
except ModuleNotFoundError as missing:
    missing.add_note("mqcluster.tracing needs OpenTelemetry. Run: pip install opentelemetry-api opentelemetry-sdk")
    raise

from mqcluster.tracing.instrumentation import instrument, processing, uninstrument

__all__ = ["instrument", "processing", "uninstrument"]
