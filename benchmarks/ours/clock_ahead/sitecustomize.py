"""Python imports this at start when its folder is on PYTHONPATH. It puts the wall clock ahead."""

import os
import time

_AHEAD_S = int(os.environ["BENCH_CLOCK_AHEAD_S"])
_time = time.time
_time_ns = time.time_ns
time.time = lambda: _time() + _AHEAD_S
time.time_ns = lambda: _time_ns() + _AHEAD_S * 10**9
