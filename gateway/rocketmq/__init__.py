"""A gateway that lets RocketMQ's own clients use the cluster, through RocketMQ's remoting protocol.

`server.py` accepts connections, and `handlers.py` says which function answers each request code. A handler is given
the client's `ClientChannel`, the `NativeClient` through which that user reaches the brokers, and the `Request`.
"""
