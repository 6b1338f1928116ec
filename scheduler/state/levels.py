"""Delay levels: how each broker's own setting meets the group's one list.

The group remembers the setting that each member last reported. Only a report that differs from that
changes the list, so restarts and failovers change nothing, whatever the brokers' settings are.
"""

from mqcluster.protocol.requests.shared_settings import CurrentLevels
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.commands import LevelsMs, ReportLevels, SetLevels
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.state import Store


class LevelsChanged(Effect):
    """The list was set, or a broker's report was noted."""


class Levels:
    """The group's list of delay levels, and what each broker has reported."""

    def __init__(self, store: Store, schedule: Schedule, effects: Effects) -> None:
        self._schedule = schedule
        self._effects = effects
        self._changes = store.cell(b"slevel changes", int, 0)
        self._stamp = store.cell(b"slevel stamp", int, 0)
        self._reports = store.cell(b"slevel reports", tuple[tuple[str, LevelsMs], ...], ())

    @property
    def current(self) -> CurrentLevels:
        return CurrentLevels(self._changes.get(), self._schedule.levels_ms)

    @property
    def stamp(self) -> int:
        """When an operator last changed the list, or 0. Among broker groups, the list with the greatest is in force."""
        return self._stamp.get()

    @property
    def reports(self) -> dict[str, LevelsMs]:
        """Each broker's setting, by its address."""
        return dict(self._reports.get())

    def replace(self, levels_ms: LevelsMs, stamp: int = 0) -> None:
        if stamp:
            self._stamp.set(stamp)
        self._schedule.set_levels(levels_ms)
        self._changes.set(self._changes.get() + 1)
        self._effects.append(LevelsChanged())

    @applies
    def set(self, context: Context, command: SetLevels) -> None:
        self.replace(command.levels_ms, self._later_stamp(command.stamp))

    def _later_stamp(self, stamp: int) -> int:
        return max(self.stamp + 1, stamp) if stamp else 0

    @applies
    def report(self, context: Context, command: ReportLevels) -> CurrentLevels:
        """A new broker's setting is no change of anything, so it counts only if nobody has set the list."""
        reports = {member: reported for member, reported in self.reports.items() if member in command.members}
        before = reports.pop(command.address, None)
        if command.levels_ms is not None:
            reports[command.address] = command.levels_ms
            joins_a_set_list = command.is_new and before is None and self.current.changes > 0
            if command.levels_ms != before and not joins_a_set_list:
                self.replace(command.levels_ms, self._later_stamp(command.stamp))
        self._reports.set(tuple(sorted(reports.items())))
        self._effects.append(LevelsChanged())
        return self.current
