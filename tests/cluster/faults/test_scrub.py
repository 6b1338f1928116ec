from faultsuite.nemeses.damage import flip_bit

import mqcluster
from mqcluster.protocol.net.address import free_addresses
from mqcluster.storage.disk import Disk
from mqcluster.storage.watermark import WATERMARK_FILE, read_watermark


async def test_a_scrub_mends_the_watermark_of_an_idle_broker(tmp_path):
    async with mqcluster.embed(tmp_path, listen=free_addresses(1)[0]) as broker:
        await broker.client.send("t", b"x")
        end = read_watermark(Disk(tmp_path))
        flip_bit(tmp_path / WATERMARK_FILE, 0)
        (report,) = await broker.client.admin.scrub()
        assert (read_watermark(Disk(tmp_path)), report.repairs) == (end, 1)
