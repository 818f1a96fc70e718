"""Which changes a report table has seen. Avni keeps one cutoff for all of an organisation's."""

from datetime import UTC, datetime

from msgspec import Struct

BEGINNING = datetime(1970, 1, 1, tzinfo=UTC)
Span = tuple[datetime, datetime]  # after the first, up to and including the second


class Coverage(Struct, frozen=True, omit_defaults=True):
    """Says how a table differs from the shared cutoff. It is stored, so only add fields."""

    behind: datetime | None = None  # its own, earlier cutoff
    ahead: tuple[Span, ...] = ()  # backfilled beyond the cutoff
    is_new: bool = False  # about to be created, where DDL commits by itself

    def unseen(self, shared: datetime, span: Span) -> list[Span]:
        """Return the parts of a span that the table lacks."""
        start, end = max(span[0], min(shared, self.behind or shared)), span[1]
        gaps = []
        for first, last in (*sorted(self.ahead), (end, end)):
            if start < min(first, end):
                gaps.append((start, min(first, end)))
            start = max(start, last)
        return gaps

    def with_span(self, span: Span) -> "Coverage":
        return Coverage(self.behind, (*self.ahead, span))

    def up_to(self, cutoff: datetime) -> "Coverage":
        return Coverage(ahead=tuple(span for span in self.ahead if span[1] > cutoff))

    def left_at(self, shared: datetime) -> "Coverage":
        """Return the coverage of a table that is out of the config while the cutoff moves on."""
        return Coverage(min(shared, self.behind or shared), self.ahead, self.is_new)


Coverages = dict[str, Coverage]  # by table, in lower case
