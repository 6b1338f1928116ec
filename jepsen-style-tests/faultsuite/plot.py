"""Latency and throughput over the fault windows, as SVG."""

import math
from collections import Counter
from html import escape

from faultsuite.history import FAILED, OK, UNKNOWN

COLOURS = {OK: "#2a6fb0", FAILED: "#c62828", UNKNOWN: "#d98400"}
_LEFT = 70
_RIGHT = 20
_LABELS_HEIGHT = 115
_PANEL_HEIGHT = 210
_GAP = 35
_LATENCY_TICKS = {-3: "1 ms", -2: "10 ms", -1: "100 ms", 0: "1 s", 1: "10 s"}
_LOWEST = -3.3
_HIGHEST = 1.3
_BUCKET_S = 0.5


def plot(history):
    origin = history.ops[0].start
    seconds = max(history.ops[-1].start - origin, 1)
    scale = max(1040 / seconds, 14)  # a long run scrolls, so that its windows stay apart
    right = _LEFT + seconds * scale
    bottoms = (_LABELS_HEIGHT + _PANEL_HEIGHT, _LABELS_HEIGHT + 2 * _PANEL_HEIGHT + _GAP)
    writes = [op for op in history.ops if op.values and op.end is not None]

    def x(time):
        return round(_LEFT + (time - origin) * scale, 1)

    parts = [
        *_windows(history.faults, x, bottoms[1], right),
        *_latency(writes, x, bottoms[0], right),
        *_throughput(writes, origin, seconds, x, bottoms[1], right),
    ]
    for second in range(0, int(seconds) + 1, 1 if seconds < 15 else 5):
        parts.append(f'<text x="{x(origin + second)}" y="{bottoms[1] + 18}" text-anchor="middle">{second} s</text>')
    size = f'width="{right + _RIGHT:.0f}" height="{bottoms[1] + 30}"'
    return f'<svg {size} role="img" aria-label="Latency and throughput over the fault windows">{"".join(parts)}</svg>'


def _windows(faults, x, bottom, right):
    label_x = -math.inf
    for fault in faults:
        start = x(fault.start)
        end = x(fault.healed) if fault.healed else right
        label_x = max(start + 9, label_x + 11)
        yield (
            f'<g><title>{escape(fault.kind)}: {escape(fault.description)}</title><rect class="fault" x="{start}" '
            f'y="{_LABELS_HEIGHT}" width="{max(end - start, 1):.1f}" height="{bottom - _LABELS_HEIGHT}"/>'
            f'<text transform="translate({label_x:.1f} {_LABELS_HEIGHT - 4}) rotate(-90)">'
            f"{escape(fault.kind)}</text></g>"
        )


def _panel(title, ticks, bottom, right):
    middle = bottom - _PANEL_HEIGHT / 2
    yield f'<text transform="translate(14 {middle}) rotate(-90)" text-anchor="middle">{title}</text>'
    for y, label in ticks:
        yield f'<path class="grid" d="M{_LEFT} {y:.1f}H{right:.1f}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>'


def _latency(writes, x, bottom, right):
    def y(exponent):
        return bottom - (min(max(exponent, _LOWEST), _HIGHEST) - _LOWEST) / (_HIGHEST - _LOWEST) * _PANEL_HEIGHT

    yield from _panel("Latency", [(y(exponent), label) for exponent, label in _LATENCY_TICKS.items()], bottom, right)
    for outcome, colour in COLOURS.items():
        # One dot for each pixel, however many operations share it.
        ops = [op for op in writes if op.outcome == outcome]
        dots = {(round(x(op.start)), round(y(math.log10(max(op.end - op.start, 1e-6))))) for op in ops}
        path = "".join(f"M{left} {top}h0" for left, top in sorted(dots))
        yield f'<path class="dots" stroke="{colour}" d="{path}"/>'


def _throughput(writes, origin, seconds, x, bottom, right):
    counts = Counter()
    for op in writes:
        counts[int((op.end - origin) / _BUCKET_S)] += len(op.placed) / _BUCKET_S
    top = math.ceil(max([*counts.values(), 1]) / 100) * 100
    ticks = [(bottom - _PANEL_HEIGHT * quarter / 4, f"{top * quarter // 4:,}") for quarter in range(5)]
    yield from _panel("Messages acknowledged a second", ticks, bottom, right)
    points = " ".join(
        f"{x(origin + (bucket + 0.5) * _BUCKET_S)},{bottom - counts[bucket] / top * _PANEL_HEIGHT:.1f}"
        for bucket in range(int(seconds / _BUCKET_S))
    )
    yield f'<polyline fill="none" stroke="{COLOURS[OK]}" stroke-width="1.5" points="{points}"/>'
