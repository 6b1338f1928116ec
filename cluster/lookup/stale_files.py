"""Choosing the index files to make again, because the log has lost most of the records that they tell of."""

from mqcluster.protocol.limits import MIB
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.lookup_index import Span

# A file with so little left of its span takes in the next one, so that the files do not outnumber the segments.
_FEW_BYTES = MIB
_LONGEST_SPAN_BYTES = 2**32  # an entry has 32 bits for its record's place


class StaleFiles:
    """Remembers how much of each file's span was kept when its oldest records were indexed."""

    def __init__(self) -> None:
        self._indexed_bytes: dict[Span, int] = {}
        self._looked_at_bytes = 0  # the size of the gaps after the log's start, when no file was stale

    def note(self, span: Span, gaps: Gaps) -> None:
        """For a file of an earlier process, give the gaps of now."""
        self._indexed_bytes[span] = gaps.kept_bytes(*span)

    def next_to_remake(self, spans: list[Span], gaps: Gaps) -> list[Span]:
        """Return the spans that one new file is to replace, or none. It offers each only once."""
        if len(self._indexed_bytes) > len(spans):
            self._indexed_bytes = {span: self._indexed_bytes[span] for span in spans}
        if (gap_bytes := gaps.size_bytes - gaps.log_start) in (0, self._looked_at_bytes):
            return []
        for before, span in zip([None, *spans], spans, strict=False):
            if 2 * gaps.kept_bytes(*span) < self._indexed_bytes[span]:
                self.note(span, gaps)
                if before is None or before.end != span.start or span.end - before.start >= _LONGEST_SPAN_BYTES:
                    return [span]
                return [before, span] if gaps.kept_bytes(*before) < _FEW_BYTES else [span]
        self._looked_at_bytes = gap_bytes
        return []
