"""The scenarios in java/, on each version of the client and with each kind of header."""

import pytest
from e2e.rocketmq_clients.programs import cases_of

# Those that wait the longest come first.
CASES = cases_of(
    "Transactions",
    "Retrying",
    "Timers",
    "Codecs",
    "Consuming",
    "Pulling",
    "Sending",
    "Requests",
    "Routes",
    "LookUp",
    "Mqadmin",
)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_scenario(runs, case):
    runs[case].expect_pass()
