"""Column types for our own tables, which behave alike in every database."""

import zlib
from datetime import UTC, datetime
from typing import Any

import msgspec
import sqlalchemy as sa


class ExactText(sa.Unicode):
    """Text that is compared byte for byte. An adapter says how, if that is not its default."""

    def __init__(self, length: int = 255, **kw: Any) -> None:
        super().__init__(length, **kw)


class LongText(sa.UnicodeText):
    """Unicode text of any length."""


class Bytes(sa.LargeBinary):
    """Bytes of any length."""


class Moment(sa.TypeDecorator[datetime]):
    """A time that is stored as UTC without a zone, so that no session's zone can shift it."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Json(sa.TypeDecorator[Any]):
    """A value that is stored as JSON text, which users can read."""

    impl = LongText
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else msgspec.json.encode(value).decode()

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else msgspec.json.decode(value)


class Packed(sa.TypeDecorator[bytes]):
    """A value stored as compressed JSON, since plans run to megabytes. It reads as JSON bytes."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else zlib.compress(msgspec.json.encode(value), 1)

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> bytes | None:
        return value and zlib.decompress(value)
