"""The broker: its state machine, request handlers and wiring."""

from mqcluster.protocol.util.platforms import refuse_on_windows

refuse_on_windows("a broker")
