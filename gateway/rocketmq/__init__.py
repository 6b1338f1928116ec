"""RocketMQ's remoting protocol, translated onto a client of the cluster."""
