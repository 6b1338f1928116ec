"""The trio client. It imports only the protocol."""

import sys

if "gevent.monkey" in sys.modules:
    from mqcluster.client.bridge.trio_under_gevent import import_trio

    import_trio()
