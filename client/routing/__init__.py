"""Which brokers there are, which of them lead, and where each topic's queues lie."""
