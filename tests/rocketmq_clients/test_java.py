"""The scenarios in java/, on each version of the client and with each kind of header."""

import pytest
from rocketmq_clients.programs import VERSIONS, scenarios_in

# Those that wait the longest come first.
CLASSES = (
    "Transactions",
    "Retrying",
    "Timers",
    "Consuming",
    "Pulling",
    "Sending",
    "Requests",
    "Routes",
    "LookUp",
    "Mqadmin",
)
CASES = [
    (version, scenario, header)
    for name in CLASSES
    for version in VERSIONS
    for scenario in scenarios_in(version, name)
    for header in ("json", "binary")
]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_scenario(runs, case):
    runs[case].expect_pass()
