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
    deleted_topic_ids = tombstones.deleted_sources(name, topic_id)
    if not deleted_topic_ids:
        return filter_
    original = filter_ or Filter(EVERYTHING, None)

    def passes(columns: Columns, count: int) -> Iterable[bool | None]:
        verdicts = original.passes(columns, count) if original.passes else repeat(True, count)
        pairs = zip(verdicts, columns.origins or repeat(None), strict=False)
        return [verdict and source_of(origin) not in deleted_topic_ids for verdict, origin in pairs]

    return Filter(original.spelling, passes)
