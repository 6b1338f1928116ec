"""Feature levels: which additions to the protocol and the data format a program understands.

Each side of a connection states its level in the handshake, and each request and log command declares the level that
brought it. A broker group uses a level once all its brokers have it, which is what lets an upgrade roll.
"""

from typing import Final

# What 0.2.0 understands. Every program that speaks this protocol version has it.
BASE_FEATURE_LEVEL: Final = 2
# This program's. Raise it in a release that adds a request, a command, or a field that must not be ignored.
FEATURE_LEVEL: Final = 2
