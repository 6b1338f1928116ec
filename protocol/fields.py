"""The bounded types that the fields of requests and replies share.

A value outside its bound is a `ProtocolError`, since no correct client sends one. What a user can get wrong, such as a
topic's name, has a wide type here. Its handler checks it, and gives an error with a remedy.
"""

from typing import Annotated

from msgspec import Meta

from mqcluster.protocol.delays import MAX_DELAY_MS
from mqcluster.protocol.limits import MAX_ERROR_CHARS
from mqcluster.protocol.schema import UInt16, UInt32, UInt63

# The broker packs these into the keys of its tables.
TopicId = UInt32
SubscriptionId = UInt32
QueueNumber = UInt16
StreamNumber = UInt16

Offset = UInt63  # a message's place in its queue
LogAddress = UInt63  # a place in the log, which is also the id of the message that was first stored there
Epoch = UInt63  # grows whenever a group is moved in a queue, which voids its leases there
TimeMs = UInt63  # since 1970
Attempt = Annotated[int, Meta(gt=0, lt=2**32)]  # the first delivery is attempt 1
DelayMs = Annotated[int, Meta(ge=0, le=MAX_DELAY_MS)]
WaitSeconds = Annotated[float, Meta(ge=0)]
ErrorText = Annotated[str, Meta(max_length=MAX_ERROR_CHARS)]
