"""Effects: what applying an entry has changed, for the parts of a broker that wait for it.

The state calls nobody. It notes effects in a list, and the broker passes them on once the whole entry is applied. They
are not stored, and the state never reads them.
"""

import msgspec


class Effect(msgspec.Struct, gc=False):
    """The base of every effect. Each is declared beside the code that notes it."""


Effects = list[Effect]
