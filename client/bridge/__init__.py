"""The bridge under `mqcluster.aio` and `mqcluster.blocking`: the trio client, run on a thread of its own.

`aio` and `blocking` hold the public classes. They differ only in how they wait (`aio_waiting`, `thread_waiting`).
Each of their calls goes through `client_calls`, which starts a job on the `trio_thread`.
"""
