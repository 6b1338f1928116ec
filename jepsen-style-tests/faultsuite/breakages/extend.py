"""Breakages of what broker groups learn from each other."""

from faultsuite.breakages.breakage import Breakage
from mqcluster.cluster.leader.settings_sync import SettingsSync


def settings_not_copied():
    """A broker group knows only the consumer groups and the levels that it was told of itself."""

    async def ignore(self, answers):
        pass

    SettingsSync._adopt = ignore


EXTEND_BREAKAGES = (
    Breakage(
        settings_not_copied,
        "kill-name-servers",
        "skipped",
        also_caught_by=("filter in force", "retries in force", "levels in force"),
    ),
)
