"""A bug ends one HTTP request, and the metrics tell of it."""

import pytest
from support import failing

from mqcluster.cluster.broker import Broker
from mqcluster.cluster.stats.collector import StatisticsCollector

pytestmark = pytest.mark.plants_bugs


async def test_a_bug_is_answered_with_500_and_counted(site, caplog):
    with failing(Broker, "cause_ofy"):
        reply = await site.fetch("/readyz")
    assert reply.status == 500 and "GET /readyz failed inside the server" in reply.json["error"]
    assert "a planted bug" in caplog.text
    metrics = await site.metrics()
    assert (metrics["internal_errors_total http"], metrics["internal_errors_total duty"]) == (1, 0)
    assert "dropped_log_lines_total" in metrics


async def test_failing_statistics_leave_the_other_metrics(site):
    with failing(StatisticsCollector, "_count_topics"):
        metrics = await site.metrics()
    assert metrics["internal_errors_total statistics"] >= 1
    assert "leader" in metrics and "topics" not in metrics
