"""What came of a case, and how that is judged."""

import math
from dataclasses import dataclass, field

from benchmarks.report import format_number
from benchmarks.stress.bystander import Send

FLOOR_MS = 250
GOAL_MS = 50
HEADINGS = ("Case", "What", "Elections", "Longest wait", "p99", "Took", "Result", "Verdict")


@dataclass
class Outcome:
    """One run of one case. A figure is None if the run broke down before it could be taken."""

    elections: int | None = None
    took_s: float | None = None
    sends: list[Send] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    remark: str | None = None

    def wait_ms(self, share=1.0):
        """Return the wait that this share of the bystander's sends did not exceed."""
        waits_s = sorted(send.wait_s for send in self.sends)
        return waits_s[math.ceil(share * len(waits_s)) - 1] * 1000 if waits_s else None

    @property
    def meets_floor(self):
        return not self.faults and self.elections == 0 and bool(self.sends) and self.wait_ms() <= FLOOR_MS

    @property
    def verdict(self):
        if not self.meets_floor:
            return "MISSES FLOOR"
        return "meets goal" if self.wait_ms() <= GOAL_MS else "meets floor"

    def cells(self):
        """Return what stands under the headings from "Elections" on."""
        result = f"WRONG: {'; '.join(self.faults)}" if self.faults else "right"
        return (
            _figure(self.elections, ""),
            _figure(self.wait_ms(), " ms"),
            _figure(self.wait_ms(0.99), " ms"),
            _figure(self.took_s, " s"),
            f"{result} ({self.remark})" if self.remark else result,
            self.verdict,
        )


def _figure(value, unit):
    return "not measured" if value is None else format_number(value) + unit
