"""The rows that versions are compared in, and the lead over 0.1.0 that each must have."""

from benchmarks.figures import Row, figure
from benchmarks.rivals import rows as rivals
from benchmarks.rows import SUITES as OWN_SUITES

_USUAL_FLOOR = 0.9
_FLOORS_OVER_0_1_0 = {
    "rivals:connections": 1.7,
    "rivals:send": 1 / 0.8,
    "rivals:send-p99": 1 / 0.8,
    "rivals:records": 1.8,
    "rivals:consume": 2.5,
    "rivals:put": 1.3,
    "rivals:put-1k": 1.3,
    "rivals:put-64k": 1.3,
    "topics-10k-all": 3,
    "dedup": 15,
    "shop": 1.7,
}


def floor_of(row, other_version):
    """Return how many times better than the other version this one must be."""
    return _FLOORS_OVER_0_1_0.get(row.name, _USUAL_FLOOR) if other_version == "0.1.0" else _USUAL_FLOOR


def _each_figure_once(rows):
    """Leave out the rows that only set an earlier row's figure against another reference."""
    by_figure = {}
    for row in rows:
        by_figure.setdefault(row.ours, row)
    return list(by_figure.values())


SUITES = {name: _each_figure_once(rows) for name, rows in OWN_SUITES.items()}
SUITES["rivals"] = [
    Row(f"rivals:{row.name}", row.title, row.unit, figure("rivals", row.job, key=row.key))
    for row in rivals.ROWS
    if row.job not in ("dedup", "shop")  # the suite `sustained` has these, in a form that any version can borrow
]
