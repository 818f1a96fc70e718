"""A job's ``create table`` file, under any name and for any of our databases.

Only what is particular to T-SQL is rewritten, so a file may also use the target's own types.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sqlglot import Dialect
from sqlglot.dialects.dialect import NormalizationStrategy

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.placeholders import masked, outermost
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, integer
from airflow_redcap_etl.formats.petl.leaves import ExtraColumn, Partition

TSQL = "tsql"
_TYPES = {
    "bit": DataType("boolean"),
    "tinyint": integer(16),
    "money": DataType("decimal", 19, 4),
    "smallmoney": DataType("decimal", 10, 4),
    "uniqueidentifier": DataType("text", 36),
    "datetimeoffset": DataType("instant"),
    "time": DataType("time"),
    **dict.fromkeys(("decimal", "numeric"), DataType("decimal", 18, 0)),
    **dict.fromkeys(("float", "real"), DataType("float")),
    **dict.fromkeys(("datetime", "datetime2", "smalldatetime"), DataType("datetime")),
    **dict.fromkeys(("varchar", "nvarchar", "nchar", "text", "ntext", "xml"), DataType("text")),
    **dict.fromkeys(("binary", "varbinary", "image"), DataType("binary")),
}
_NAME = r'(?:"[^"]*"|[\w$#]+)'  # in masked text, where every quoted name has double quotes
_FLAGS = re.IGNORECASE | re.DOTALL
_CREATE = re.compile(
    rf"\bcreate\s+table\s+(?:if\s+not\s+exists\s+)?{_NAME}(?:\s*\.\s*{_NAME})*\s*\(", _FLAGS
)
_COLUMN = re.compile(rf"\s*({_NAME})\s+({_NAME})(\s*\([^)]*\))?", _FLAGS)
_KEY = re.compile(
    rf"\s*(?:(?:constraint|(?:primary|foreign)\s+key|unique|check)\b"
    rf"|(?:key|index)\b\s*(?:{_NAME}\s*)?\w*\s*\(\s*(?!max\b)[^\d\s])",
    _FLAGS,
)
_CONSTRAINT_NAME = re.compile(rf"\bconstraint\s+{_NAME}", _FLAGS)
_IDENTITY = re.compile(r"(?<!\bas\s)\bidentity\b(?:\s*\([^)]*\))?", _FLAGS)
_STORAGE = re.compile(
    rf"\b(?:(?:non)?clustered|rowguidcol|sparse|not\s+for\s+replication)\b|\bwith\s*\([^)]*\)"
    rf"|\b(?:textimage_)?on\s+(?!delete\b|update\b|conflict\b){_NAME}(?:\s*\([^)]*\))?"
    r"|\bcollate\s+\w+_c[is]_a[is]\w*",
    _FLAGS,
)
_ONLY_TSQL = re.compile(
    r"\[\w|\(\s*max\s*\)|\bidentity\s*\(|\bbit\b(?!\s*\()|getdate|clustered", _FLAGS
)
_PLAIN_DEFAULT = re.compile(
    r"\bdefault\s*((?:\(\s*)+)(-?[\d.]+|(?:'[^']*')+|current_timestamp)((?:\s*\))+)", _FLAGS
)
_ON_ITS_OWN = r"\b(?:create|alter|insert|grant|comment)\b"


def unquoted(name: str) -> str:
    return name.strip().strip('[]"`')


def stored_name(db: Adapter, name: str) -> str:
    """Return the name as the database would keep it unquoted, so that SQL need not quote it."""
    strategy = Dialect.get_or_raise(db.sql_dialect).normalization_strategy
    folds = strategy is NormalizationStrategy.LOWERCASE and not name.strip().startswith('"')
    return unquoted(name).lower() if folds else unquoted(name)


def table_name(db: Adapter, text: str) -> TableName:
    *schemas, name = (stored_name(db, part) for part in text.split("."))
    if len(schemas) > 1:
        raise EtlError(f"'{text}' names a database.", "Leave that to the datasource.")
    is_usual = not schemas or schemas[0].lower() == "dbo"
    return TableName(name, "" if is_usual and db.sql_dialect != TSQL else "".join(schemas))


def portable_clock(sql: str, dialect: str) -> str:
    clock = re.compile(r"\b(?:getdate|sysdatetime)\s*\(\s*\)", _FLAGS)
    return _Code(sql, dialect).sub(clock, "(CURRENT_TIMESTAMP)").text


def is_foreign(db: Adapter, text: str) -> bool:
    """Say whether the SQL shows itself to be T-SQL, and the database speaks something else."""
    unknown = _TYPES.keys() - db.access.named_types.keys()
    words = set(re.findall(r"\w+", text.lower()))
    return db.sql_dialect != TSQL and bool(words & unknown or _ONLY_TSQL.search(text))


class _Code:
    """SQL that is searched with its strings and comments hidden."""

    def __init__(self, text: str, dialect: str, mask: str | None = None) -> None:
        self.text, self.dialect = text, dialect
        self.mask = masked(text, dialect) if mask is None else mask

    def __getitem__(self, part: slice) -> "_Code":
        return _Code(self.text[part], self.dialect, self.mask[part])

    def sub(self, pattern: re.Pattern[str], new: str = "") -> "_Code":
        text = self.text
        for found in reversed(list(pattern.finditer(self.mask))):
            text = text[: found.start()] + new + text[found.end() :]
        return self if text == self.text else _Code(text, self.dialect)

    def split(self, separator: str) -> Iterator["_Code"]:
        """Split outside parentheses. Each part comes without the comments around it."""
        start = 0
        for found in re.finditer(f"{separator}|\\Z", outermost(self.mask), _FLAGS):
            part, start = self[start : found.start()], found.end()
            if part.mask.strip():
                yield part[len(part.mask) - len(part.mask.lstrip()) : len(part.mask.rstrip())]


class Definition:
    def __init__(
        self,
        db: Adapter,
        text: str,
        *,
        is_tsql: bool,
        extra_columns: Sequence[ExtraColumn] = (),
        partition: Partition | None = None,
    ) -> None:
        """Parse a file. Without ``is_tsql``, it is translated only if it has signs of T-SQL."""
        self._db = db
        self._bits: set[str] = set()
        self._dialect = TSQL if re.search(r"\[\w", text) else db.sql_dialect
        code = _Code(text, self._dialect)
        if len(found := list(_CREATE.finditer(code.mask))) != 1:
            cause = f"It has {len(found)} statements of the form 'create table name (...)'."
            raise EtlError(cause, "Give it one.")
        opened = found[0].end() - 1
        if (closed := outermost(code.mask[opened:]).find(")")) < 0:
            raise EtlError("The list of columns is never closed.", "End it with ')'.")
        lines = list(code[opened + 1 : opened + closed].split(","))
        last = max((n for n, line in enumerate(lines, 1) if not _KEY.match(line.mask)), default=0)
        lines[last:last] = [_Code(f"{c.name} {c.type}", self._dialect) for c in extra_columns]
        # What precedes it can only drop or guard the table, which is now our work.
        if re.search(_ON_ITS_OWN, code.mask[: found[0].start()], _FLAGS):
            raise EtlError(
                "Another statement precedes 'create table'.", "Give it a sql-execution job."
            )
        rest = code[opened + closed + 1 :].sub(re.compile(r"\bend\b[\s;]*(?:go\s*)?\Z", _FLAGS))
        ended = re.search(r";|\bgo\b|\b(?:create|alter|insert|grant)\b|\Z", rest.mask, _FLAGS)
        assert ended
        options = rest[: ended.start()]
        following = list(rest[ended.start() :].split(r";|\bgo\b"))
        self._translates = db.sql_dialect != TSQL and (is_tsql or is_foreign(db, text))
        self._has_key = re.search(r"\bprimary\s+key\b", code.mask, _FLAGS) is not None
        # Names of constraints must be unique in a schema, which the live table's would not allow.
        self._lines = [self._line(line.sub(_CONSTRAINT_NAME)) for line in lines]
        self._options = "".join(f" {self._plain(part)}" for part in options.split(";")).rstrip()
        if self._translates:
            self._options = self._options or db.table_options
        if partition:
            self._options += db.access.partition_clause(
                unquoted(partition.scheme), unquoted(partition.column)
            )
        self.following = [self._plain(statement) for statement in following]  # such as its indexes

    def create(self, name: TableName) -> str:
        body = ",\n".join(self._lines)
        return f"CREATE TABLE {self._db.quote(name)} (\n{body}\n){self._options}"

    def as_declared(self, field: Field) -> Field:
        """Return a ``bit`` column as a boolean, so that any number but zero is stored as 1."""
        return replace(field, type=_TYPES["bit"]) if field.name in self._bits else field

    def _plain(self, code: _Code) -> str:
        """Translate anything but a column's name and type."""
        if not self._translates:
            return code.text
        code = code.sub(re.compile(r'(?:\bdbo|"   ")\.', _FLAGS))
        if not re.match(r"\s*create\b", code.mask, _FLAGS):  # where ON names a table
            code = code.sub(_STORAGE)
        text = code.sub(re.compile(r"\b(?:non)?clustered\b", _FLAGS)).text
        if re.search(r"\b(?:primary\s+key|unique)\b", code.mask[:30], _FLAGS):
            text = re.sub(r"\s+(?:asc|desc)\b(?=\s*[,)])", "", text, flags=_FLAGS)
        code = _Code(portable_clock(text, self._dialect), self._dialect)
        text = code.text
        for found in reversed(list(re.finditer(r"\"[^\"]*\"|'[^']*'", code.mask))):
            written = text[found.start() : found.end()]
            if written[0] == "[":
                written = self._db.quote(stored_name(self._db, written))
            text = text[: found.start()] + re.sub("^[Nn]'", "'", written) + text[found.end() :]
        return text

    def _line(self, line: _Code) -> str:
        column = _COLUMN.match(line.mask)
        if not self._translates or not column or _KEY.match(line.mask):
            return self._plain(line)
        stored = stored_name(self._db, line.text[slice(*column.span(1))])
        name = self._db.quote(stored)
        type_, sizes = unquoted(line.text[slice(*column.span(2))]), (column[3] or "").strip()
        if type_.lower() == "as":
            raise EtlError(f"The computed column {name} cannot be translated.", "Select its value.")
        rest = line[column.end() :]
        native = (
            type_ + sizes
            if re.match(r"\s*with(out)?\s+time|\s*varying", rest.mask, _FLAGS)
            else self._native(type_, sizes)
        )
        tail = self._plain(rest.sub(_IDENTITY))
        if type_.lower() == "bit" and not sizes:
            self._bits.add(stored)
            # A boolean column takes '1', but not 1.
            tail = re.sub(r"(?i)\bdefault\s*\(*\s*([01])\b\s*\)*", r"DEFAULT '\1' ", tail)
        tail = self._bare_default(tail, native)
        if _IDENTITY.search(rest.mask) and self._has_key:
            tail = re.sub(r"(?i)\bnot\s+null\b", "", tail)
            return self._db.access.self_numbering(name, native) + " " + tail.strip()
        return f"{name} {native}{tail}"

    def _bare_default(self, tail: str, native: str) -> str:
        """Remove the parentheses that T-SQL puts around a default, as MySQL 5 refuses them."""
        found = _PLAIN_DEFAULT.search(masked(tail, self._db.sql_dialect))
        if not found or found[1].count("(") != found[3].count(")"):
            return tail
        if native.upper().endswith(("TEXT", "BLOB")):  # for these, MySQL 8 needs them
            return tail
        value = tail[slice(*found.span(2))]
        if value[0].isalpha():  # the clock must then be as precise as its column
            if not (precise := re.fullmatch(r"DATETIME(\(\d\))", native)):
                return tail
            value += precise[1]
        return f"{tail[: found.start()]}DEFAULT {value}{tail[found.end() :]}"

    def _native(self, name: str, sizes: str) -> str:
        numbers = [int(number) for number in re.findall(r"\d+", sizes)]
        type_ = _TYPES.get(name.lower())
        if type_ is None or (name.lower() == "bit" and numbers):
            return name + sizes
        if numbers and type_.kind in ("text", "binary", "decimal"):
            type_ = replace(type_, size=numbers[0], scale=numbers[1] if numbers[1:] else None)
        return self._db.access.native_type(type_)
