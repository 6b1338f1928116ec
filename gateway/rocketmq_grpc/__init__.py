"""RocketMQ 5's gRPC protocol, in front of mqcluster's own clients.

`server` takes connections, `http2` turns one into calls, and `handlers` says which function answers each.
What it has in common with the older protocol is in `gateway/rocketmq/`.
"""
