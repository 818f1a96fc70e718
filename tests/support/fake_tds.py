"""A connection like pymssql's that records its T-SQL and acts it out on a SQLite file.

It lets whole runs produce their statements where there is no server. It proves nothing about how
SQL Server would answer them.
"""

import re
import sqlite3
from datetime import datetime

import pymssql
from pymssql._mssql import substitute_params

_NAME = r"(?:\[?\w+\]?\.)?\[?([^\]']+)\]?"
_TABLE = rf"OBJECT_ID\(N'(?:tempdb\.\.)?{_NAME}'\)"
_MASTER = "SELECT name FROM sqlite_master WHERE"
_SIZE = "CAST(substr(type, instr(type, '(') + 1) AS INT)"
_BASE = "replace(lower(substr(type, 1, instr(type || '(', '(') - 1)), 'integer', 'int')"
# What is asked -> what SQLite runs in its place. The first that matches counts.
ANSWERS = {
    r"@@version": "SELECT 'Microsoft SQL Server 2016 - 13.0.1.1'",
    r"^SELECT schema_name\(\)": "SELECT 'dbo'",
    r"sys\.system_views": "SELECT 'dm_exec_sessions'",
    r"transaction_isolation_level": "SELECT 'READ COMMITTED'",
    r"@@SERVERNAME": "SELECT 'server', 'database', 'dbo'",
    r"sp_getapplock": "SELECT 0",
    r"^EXEC sp_rename N'" + _NAME + r"', N'(.*)', ": r"ALTER TABLE [\1] RENAME TO [\2]",
    r"sys\.objects\.name IN \((?:CAST\()?N'([^']*)'": rf"{_MASTER} name = '\1'",
    r"t\.type IN \('U', 'V'\)": (
        "SELECT name, type = 'view' FROM sqlite_master WHERE type IN ('table', 'view')"
    ),
    r"c\.system_type_id\).*" + _TABLE: (
        rf"SELECT name, {_BASE}, NULL, CASE WHEN type LIKE 'n%' THEN 2 ELSE 1 END * coalesce("
        rf"nullif({_SIZE}, 0), -1), {_SIZE}, CAST(substr(type, instr(type, ',') + 1) AS INT),"
        r""" NOT "notnull", dflt_value, type = 'INTEGER', 0, NULL, NULL"""
        r" FROM pragma_table_info('\1')"
    ),
    r"'trigger', g\.name": (
        """SELECT k."table", 'foreign key', 'mine', t.name, k."table", NULL, 0"""
        " FROM sqlite_master t, pragma_foreign_key_list(t.name) k"
        " WHERE t.sql NOT LIKE '%CONSTRAINT _etl_%'"
    ),
    r"COUNT\(\*\) FROM sys\.triggers": "SELECT 0, 0",
    r"\bsys\.|HAS_PERMS_BY_NAME|fn_listextendedproperty": "SELECT 1 WHERE 0",
    r"^(SET|DECLARE|IF) |^ALTER TABLE \S+ (ADD|DROP) CONSTRAINT": "",
}
SPELLINGS = {
    r"\) ON \[\w+\]\(\[\w+\]\)$": ")",
    r"\bN'": "'",
    r" \+ '%+'": " || '%'",
    r"\[?\bdbo\]?\.": "",
    r"\((?i:max)\)": "",
    r"\b(BIG)?INT( NOT NULL)? IDENTITY(\(\d, ?\d\))?": "INTEGER",
    r"COLLATE Latin1\w+|WITH \(UPDLOCK, ROWLOCK\)": "",
    r"DATEDIFF_BIG\(.*?\)\)": "(julianday('now') - 2440587.5) * 864e5",
    r"CAST\(('[^']*') AS DATETIME2\)": r"replace(\1, 'T', ' ')",
    r"CAST\('' AS NVARCHAR\) \+|(?<=\\') \+(?= ')": lambda found: "||" * (found[0] == " +"),
    r"\b0x([0-9a-fA-F]*)": r"X'\1'",
    r"(?s)^SELECT TOP (\d+)(.*)": r"SELECT \2 LIMIT \1",
    r"(?s) OUTPUT inserted\.(\S+)(.*)": r"\2 RETURNING \1",
    r"(?s)^UPDATE (\S+) (.*) FROM \1, ": r"UPDATE \1 \2 FROM ",
    r"(max\([\w.]+_at\) AS) (\w+)": r'\1 "\2 [DATETIME2]"',
    r"^CREATE TABLE \[#": "CREATE TEMP TABLE [#",
}
sqlite3.register_converter("DATETIME2", lambda text: datetime.fromisoformat(text.decode()))


def in_sqlite(sql):
    for pattern, answer in ANSWERS.items():
        if found := re.search(pattern, sql, re.DOTALL):
            return [found.expand(answer)]
    for pattern, spelling in SPELLINGS.items():
        sql = re.sub(pattern, spelling, sql)
    if sql.startswith(drop := "DROP TABLE IF EXISTS "):
        return [drop + name for name in sql.removeprefix(drop).split(", ")]
    return [sql]


class Connection:
    def __init__(self, path, statements):
        self.statements = statements
        self.commits_itself = False
        self.file = sqlite3.connect(
            path,
            30,
            sqlite3.PARSE_DECLTYPES | sqlite3.PARSE_COLNAMES,
            isolation_level=None,
            check_same_thread=False,
        )
        self.file.execute("PRAGMA legacy_alter_table = ON")
        self.commit, self.rollback = self.file.commit, self.file.rollback
        self.close = self.file.close

    def autocommit(self, is_on):
        self.commits_itself = is_on

    def cursor(self):
        return self.file.cursor(lambda file: Cursor(file, self))

    def begin(self):
        if not self.commits_itself and not self.file.in_transaction:
            self.file.execute("BEGIN IMMEDIATE")

    def bulk_copy(self, table, rows, places, *_, **__):
        (table,) = in_sqlite(table)
        names = [c[0] for c in self.file.execute(f"SELECT * FROM {table} LIMIT 0").description]
        columns = ", ".join(f"[{names[place - 1]}]" for place in places)
        plain = (
            [c if isinstance(c, int | float | bytes | None) else str(c) for c in r] for r in rows
        )
        self.begin()
        marks = ", ".join("?" * len(places))
        self.file.executemany(f"INSERT INTO {table} ({columns}) VALUES ({marks})", plain)


class Cursor(sqlite3.Cursor):
    def __init__(self, file, owner):
        super().__init__(file)
        self.owner = owner

    def execute(self, sql, parameters=None):
        sql = substitute_params(sql, parameters, use_datetime2=True).decode() if parameters else sql
        self.owner.statements.append(sql)
        for statement in in_sqlite(sql.strip()):
            if statement and not statement.startswith("SELECT"):
                self.owner.begin()
            try:
                super().execute(statement)
            except sqlite3.Error as error:
                raise pymssql.ProgrammingError(102, f"{error} in {statement!r}") from None

    def executemany(self, sql, rows):
        for parameters in rows:
            self.execute(sql, parameters)

    def nextset(self):
        return None
