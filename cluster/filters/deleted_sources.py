"""Keeping from readers the retries and dead letters whose topic has been deleted (see `state.topic_tombstones`)."""

from collections.abc import Iterable
from itertools import repeat

from mqcluster.cluster.filters.compiler import Filter
from mqcluster.cluster.state.topic_tombstones import TopicTombstones, source_of
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.groups import EVERYTHING


def without_deleted_sources(
    tombstones: TopicTombstones, name: str, topic_id: int, filter_: Filter | None
) -> Filter | None:
    """Return a filter that also rejects the copies from deleted topics. It may run on another thread."""
    gone = tombstones.deleted_sources(name, topic_id)
    if not gone:
        return filter_
    spelling, wanted = filter_ or (EVERYTHING, None)

    def passes(columns: Columns, count: int) -> Iterable[bool | None]:
        verdicts = wanted(columns, count) if wanted else repeat(True, count)
        pairs = zip(verdicts, columns.origins or repeat(None), strict=False)
        return [verdict and source_of(origin) not in gone for verdict, origin in pairs]

    return Filter(spelling, passes)
