"""A service of three replicas that needs no separate broker: each has one inside.

Run it with: python examples/replicated_service.py

It starts three copies of itself, gives them jobs, kills the one that leads, and gives the others more.
"""

import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

from mqcluster import aio, blocking
from mqcluster.protocol.net.address import free_addresses


async def replica(data_dir: str, address: str, peers: str) -> None:
    async with aio.embed(data_dir, listen=address, peers=peers) as broker:

        async def square(job: aio.Message) -> None:
            # A job comes again if its replica dies just now, and the key keeps its result from doing so.
            await broker.client.send("results", str(int(job.body) ** 2), dedup_key=job.id)

        await broker.client.consume("jobs", square, group="squarers")


def main(folder: Path) -> None:
    addresses = free_addresses(3)  # a real service has three machines, and `credentials=`
    peers = ",".join(addresses)
    replicas = {a: subprocess.Popen([sys.executable, __file__, folder / a[-5:], a, peers]) for a in addresses}
    try:
        with blocking.connect(peers) as client, client.subscribe("results") as results:
            for jobs in ("123", "456"):
                for job in jobs:
                    client.send("jobs", job)
                print("results:", *sorted(int(next(results).body) for _ in jobs))
                if len(replicas) == 3:
                    leader = replicas.pop(client.admin.status()[0].leader)
                    leader.kill()
                    leader.wait()
                    print("killed the leader")
    finally:
        for process in replicas.values():
            process.kill()
            process.wait()


if __name__ == "__main__":
    if sys.argv[1:]:
        asyncio.run(replica(*sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
