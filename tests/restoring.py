"""A broker group that is restored while its clients run."""

import subprocess
import sys

from mqcluster import blocking
from mqcluster.protocol.net.address import free_addresses


class Restorable:
    """A group of one, which can be stopped, started, and restored at its own address."""

    def __init__(self, root):
        self._root = root
        self._data_dir = root / "first"
        (self.address,) = free_addresses(1)
        self._running = None

    def start(self):
        self._running = blocking.embed(self._data_dir, listen=self.address)
        self.client = self._running.__enter__().client
        self.client.admin.topics()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *failure):
        self.stop()

    def stop(self):
        self._running.__exit__(None, None, None)

    def restore(self):
        backup = self._root / "backup"
        self.client.admin.backup(backup)
        self.stop()
        self._data_dir = self._root / "restored"
        options = ["--data-dir", self._data_dir, "--listen", self.address]
        subprocess.run([sys.executable, "-m", "mqcluster", "restore", backup, *options], check=True)
        self.start()
