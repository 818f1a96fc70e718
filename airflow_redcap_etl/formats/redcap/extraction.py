"""Records fetched in pages, several at a time, each page checked before it counts."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack

from airflow_redcap_etl.core.background import in_background, map_ahead
from airflow_redcap_etl.formats.redcap.client import RedcapClient
from airflow_redcap_etl.formats.redcap.failures import BadReplyError, ReplyTooLargeError
from airflow_redcap_etl.formats.redcap.schema import TaskSchema
from airflow_redcap_etl.formats.redcap.source import MAX_VARIABLES, list_ids, record_params
from airflow_redcap_etl.formats.redcap.transform import Decoder, Page

CELLS_PER_PAGE = 400_000
CELLS_WORTH_A_REQUEST = 50_000
CELLS_PER_CHUNK = 1_800_000  # every column of a chunk has a fixed price, so chunks are large
CELLS_WORTH_A_PROCESS = 1_000_000
# Cells say little about memory where values are long, so there are limits in bytes too.
BYTES_PER_PAGE = 4 << 20  # of values
BYTES_PER_CHUNK = 16 << 20
BYTES_PER_REPLY = 24 << 20  # of JSON, unless it holds a single record
PAGES_WAITING = 2
SHRINK_FACTOR = 4
SHRINKING_ATTEMPTS = 2
ATTEMPTS_FOR_MISSING = 2  # where a reply may lack records


def page_size(
    schema: TaskSchema, records: int, cells_per_record: float, most: int | None, requests: int
) -> int:
    """Return the records per request: few enough for the server, and evenly spread."""
    spread = max(-(-records // requests), CELLS_WORTH_A_REQUEST / cells_per_record)
    variables = MAX_VARIABLES - len(schema.request.fields) - len(schema.request.forms)
    return max(1, int(min(CELLS_PER_PAGE / cells_per_record, spread, variables, most or variables)))


class PageSize:
    """The records per request. It shrinks when REDCap chokes, and grows back ever more warily."""

    def __init__(self, most: int) -> None:
        self.now = self._most = self.affordable = most
        self._successes, self._patience, self._has_grown = 0, 2, False

    def measured(self, records: int, size: int) -> None:
        """Note the bytes that some records' values took, and ask for only as many as will fit."""
        most = records * BYTES_PER_PAGE // max(size, 1)
        self.affordable = max(1, min(most, self.affordable * SHRINK_FACTOR, self._most))

    def failed(self, asked: int) -> None:
        self.now = max(1, min(self.now, asked // SHRINK_FACTOR))
        self._patience *= 4 if self._has_grown else 1
        self._successes, self._has_grown = 0, False

    def succeeded(self) -> None:
        self._successes += 1
        if self.now < self._most and self._successes >= self._patience:
            self.now = min(self.now * 2, self._most)
            self._successes, self._has_grown = 0, True


class Extraction:
    """Use it as a context manager: leaving calls off the requests not yet sent."""

    def __init__(
        self,
        client: RedcapClient,
        schema: TaskSchema,
        exported: Sequence[str],
        ids: Sequence[str],
        records_per_page: int,
        requires_all: bool,
        kept: Sequence[str] = (),  # as in Decoder
    ) -> None:
        self.absent: list[str] = []  # asked for and not delivered; with requires_all, deleted
        self._client = client
        self._record_id = schema.record_id
        self._params = record_params(schema.request.fields, schema.request.forms)
        self._ids = ids
        self._cleanup = ExitStack()
        is_long = len(ids) * len(exported) >= CELLS_WORTH_A_PROCESS and os.cpu_count() != 1
        self._decoder = Decoder(schema, exported, self._cleanup if is_long else None, kept)
        self._size = PageSize(records_per_page)
        self._requires_all = requires_all
        self._stop = threading.Event()
        self._begun: tuple[Future[list[Page] | None], Iterator[list[Page]]] | None = None
        self._is_fetched = False

    def __enter__(self) -> "Extraction":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop.set()
        self._cleanup.close()

    def begin(self) -> None:
        """Start to fetch the first chunk, unless that has been done."""
        if not self._begun:
            chunks = self._gathered()
            self._begun = in_background(next, chunks, None), chunks

    def chunks(self, when_fetched: Callable[[], None] = lambda: None) -> Iterator[list[Page]]:
        """Yield the pages in the order of the ids, gathered until they are worth transforming.

        ``when_fetched`` is called once no request is left, unless they were called off.
        """
        self.begin()
        assert self._begun
        chunk, rest = self._begun[0].result(), self._begun[1]
        self._begun = None  # which would keep the first chunk in memory
        while chunk and not self._is_fetched:
            yield chunk
            chunk = next(rest, None)
        if not self._stop.is_set():
            when_fetched()
        if chunk:
            yield chunk

    def _gathered(self) -> Iterator[list[Page]]:
        chunk, cells = [], 0
        for pages in self._groups_of_pages(self._ids):
            chunk += pages
            cells += sum(page.cell_count for page in pages)
            if cells >= CELLS_PER_CHUNK or _bytes_in(chunk) >= BYTES_PER_CHUNK:
                yield chunk
                chunk, cells = [], 0
        self._is_fetched = True
        self._cleanup.close()  # before the next extraction starts a decoder of its own
        if chunk:
            yield chunk

    def _groups_of_pages(self, ids: Sequence[str]) -> Iterator[list[Page]]:
        def groups() -> Iterator[Sequence[str]]:
            start = 0
            while group := ids[start : start + self._size.affordable]:
                start += len(group)
                yield group

        threads = self._client.max_requests + 1  # one can decode while the others wait
        for pages, left in map_ahead(self._fetch, groups(), threads + PAGES_WAITING, threads):
            yield pages
            if left:
                yield from self._groups_of_pages(left)

    def _fetch(self, ids: Sequence[str]) -> tuple[list[Page], Sequence[str]]:
        """Return the pages of these records, and the ids of those for which there was no room."""
        pages: list[Page] = []
        done = 0
        while done < len(ids) and _bytes_in(pages) < BYTES_PER_PAGE:
            page, asked = self._fetch_page(ids[done:])
            pages.append(page)
            done += asked
        delivered = {record for page in pages for record in page.records}
        missing = [record for record in ids[:done] if record not in delivered]
        for _ in range(0 if self._requires_all else ATTEMPTS_FOR_MISSING):
            asked = 0
            while asked < len(missing):
                page, count = self._fetch_page(missing[asked:])
                pages.append(page)
                delivered.update(page.records)
                asked += count
            missing = [record for record in missing if record not in delivered]
        self.absent += missing
        return pages, ids[done:]

    def _fetch_page(self, ids: Sequence[str]) -> tuple[Page, int]:
        """Return a page of the first records, and how many were asked for."""
        return self._client.retrying(self._stop, SHRINKING_ATTEMPTS)(self._try_page, ids)

    def _try_page(self, ids: Sequence[str]) -> tuple[Page, int]:
        asked = ids[: min(self._size.now, self._size.affordable)]
        params, limit = {**self._params, "records": asked}, BYTES_PER_REPLY * (len(asked) > 1)
        try:
            page = self._client.attempt("record", self._decoder.decode, params, self._stop, limit)
            self._refuse_if_listed(set(asked) - set(page.record_ids), len(asked))
        except BadReplyError as error:
            if limit and isinstance(error, ReplyTooLargeError):  # no failure, so it costs no retry
                self._size.measured(len(asked), limit)
                return self._try_page(asked[: max(1, len(asked) // SHRINK_FACTOR)])
            self._size.failed(len(asked))
            raise
        self._size.succeeded()
        self._size.measured(len(asked), len(page.packed))
        # A server that matches ids without regard to case sends records of other pages.
        strays = set(page.record_ids) - set(asked)
        return page.without(strays) if strays else page, len(asked)

    def _refuse_if_listed(self, missing: set[str], asked: int) -> None:
        if (
            missing
            and self._requires_all
            and missing & set(list_ids(self._client, self._record_id))
        ):
            raise BadReplyError(
                f"REDCap's reply lacks {len(missing)} of the {asked} records asked for, though it"
                " still lists them."
            )


def _bytes_in(pages: Sequence[Page]) -> int:
    return sum(len(page.packed) for page in pages)
