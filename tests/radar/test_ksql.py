"""The language: what expressions give, and what is refused with its line."""

import random
import re
from datetime import date, datetime
from pathlib import Path

import polars as pl
import pytest

from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.formats.radar.evaluator.evaluation import FUNCTIONS, Scope
from airflow_redcap_etl.formats.radar.evaluator.queries import check_script
from airflow_redcap_etl.formats.radar.ksql.expressions import parse_expression
from airflow_redcap_etl.formats.radar.ksql.script import read_script
from airflow_redcap_etl.formats.radar.ksql.tokens import Tokens
from tests.radar.studies import EXAMPLE, export, message, stored, write_process
from tests.support.loads import load
from tests.support.sweeps import EXHAUSTIVE

SWEEP = 10 if EXHAUSTIVE else 1
NOON = "FROM_UNIXTIME(1772452800123)"
NO_TEXT = "CAST(NULL AS VARCHAR)"
EXPRESSIONS = {
    "1 + 2 * 3 - -4": 11,
    "-7 / 2": -3,
    "-7 % 2": -1,
    "7 / 2.0": 3.5,
    "1 / 0": None,
    "'it''s' + ' ' || 'so'": "it's so",
    f"{NO_TEXT} != 'a'": False,
    f"NOT {NO_TEXT} = 'a'": True,
    "NULL IS DISTINCT FROM 1": True,
    "2 NOT BETWEEN 1 AND 3 OR 2 IN (1, 2.0) AND NULL IS NULL": True,
    "'a.c' LIKE 'a._' AND 'abc' NOT LIKE 'a.%' AND '5%' LIKE '5!%' ESCAPE '!'": True,
    "CASE 2 WHEN 1 THEN 'a' WHEN 2 THEN 'b' END": "b",
    "COALESCE(NULL, NULLIF(1, 1), IFNULL(NULL, 2.5))": 2.5,
    "GREATEST(1, NULL, 3) + LEAST(5, 4)": 7,
    "CAST(-1.9 AS INT)": -1,
    "CAST(1e30 AS BIGINT)": 2**63 - 1,
    "CAST('1.5' AS INT)": None,
    "CAST(' +15 ' AS BIGINT)": 15,
    "CAST('Yes' AS BOOLEAN)": True,
    "CAST(1.25 AS DECIMAL(4, 1))": 1.3,
    "TRANSFORM(ARRAY[5, NULL], x => x + 5)": [10, None],
    "CAST(9.96 AS DECIMAL(2, 1))": None,
    "CAST(CAST(10 AS DECIMAL(4, 2)) AS STRING)": "10.00",
    "CAST(CAST(-0.001 AS DECIMAL(4, 2)) AS STRING)": "0.00",
    "PARSE_DATE('2026-03-02T23:30', 'yyyy-MM-dd')": date(2026, 3, 2),
    "PARSE_DATE('on 2026-03-02', 'yyyy-MM-dd')": None,
    "PARSE_DATE('2 March 2026 (%)', 'd MMMM yyyy')": date(2026, 3, 2),
    f"TO_JSON_STRING(ARRAY[{NOON}, NULL])": '["2026-03-02T12:00:00.123",null]',
    f"TO_JSON_STRING(CAST({NOON} AS DATE))": '"2026-03-02"',
    "CAST(3.0 AS STRING) + CAST(1.7e9 AS STRING) + CAST(-1.2e-4 AS STRING)": "3.01.7E9-1.2E-4",
    "CAST('2026-03' AS TIMESTAMP)": datetime(2026, 3, 1),
    "CAST('2026-03-02T12:00+01:00' AS TIMESTAMP)": datetime(2026, 3, 2, 11),
    f"CAST({NOON} AS DATE)": date(2026, 3, 2),
    f"CAST({NOON} AS VARCHAR)": "2026-03-02T12:00:00.123",
    "CAST(ARRAY['1', 'x'] AS ARRAY<INT>)": [1, None],
    "CAST(STRUCT(a := '1') AS STRUCT<a INT, b INT>)": {"A": 1, "B": None},
    "ARRAY[ROUND(-2.5), ROUND(2.5), CEIL(1.2), FLOOR(-1.2), ABS(-3), SIGN(-9)]": [
        -2,
        3,
        2,
        -2,
        3,
        -1,
    ],
    "ROUND(1.005, 2)": 1.01,
    "ROUND(1.005e0, 2)": 1.01,
    "ARRAY[ROUND(-2.5e0), ROUND(2.5e0), CEIL(1.2e0), FLOOR(-1.2e0)]": [-2, 3, 2, -2],
    "ARRAY[SQRT(9), POWER(2, 3), LN(EXP(0))]": [3, 8, 0],
    "UCASE('é') + LCASE('B') + TRIM(' c ') + INITCAP('dE f-g')": "ÉbcDe F-g",
    "ARRAY[SUBSTRING('stream', 2, 3), SUBSTRING('stream', -2), SUBSTRING('s', 5)]": [
        "tre",
        "am",
        "",
    ],
    "ARRAY[LEN('éa'), INSTR('éab', 'b'), INSTR('a', 'z')]": [2, 3, 0],
    f"CONCAT('a', {NO_TEXT}, 'b') + CONCAT_WS('-', 'c', NULL, 'd')": "abc-d",
    "LPAD('7', 4, 'ab') + RPAD('xyz', 2, '.')": "aba7xy",
    "REPLACE('a.b', '.', '$1')": "a$1b",
    "SPLIT('a,,b,', ',')": ["a", "", "b", ""],
    r"REGEXP_REPLACE('ab12', '(\d)', '$1x')": "ab1x2x",
    r"REGEXP_EXTRACT('(\d)(\d)', 'a12', 2)": "2",
    r"REGEXP_EXTRACT_ALL('(\d)x', '1x2x', 1)": ["1", "2"],
    r"REGEXP_SPLIT_TO_ARRAY('a1b', '\d')": ["a", "b"],
    """EXTRACTJSONFIELD('{"a": {"b": 5}}', '$.a.b')""": "5",
    "TO_JSON_STRING(STRUCT(a := ARRAY[1.0, NULL], `b` := true))": '{"A":[1.0,null],"b":true}',
    f"UNIX_TIMESTAMP(TIMESTAMPSUB(HOURS, 1, TIMESTAMPADD(SECONDS, 3601, {NOON})))": 1772452801123,
    f"FORMAT_TIMESTAMP({NOON}, 'yyyy-MM-dd''T''HH:mm:ss.SSSXXX')": "2026-03-02T12:00:00.123Z",
    "TIMESTAMPTOSTRING(0, 'd MMM HH:mm', 'Asia/Kolkata')": "1 Jan 05:30",
    "PARSE_TIMESTAMP('2026-03-29 02:30', 'yyyy-MM-dd HH:mm', 'Europe/Berlin')": datetime(
        2026, 3, 29, 1, 30
    ),
    "STRINGTOTIMESTAMP('1970-01-01 01:00 +0100', 'yyyy-MM-dd HH:mm Z')": 0,
    "PARSE_TIMESTAMP('soon', 'yyyy-MM-dd')": None,
    "FORMAT_DATE(DATEADD(DAYS, 1, PARSE_DATE('31/01/2026', 'dd/MM/yyyy')), 'EEE d')": "Sun 1",
    "UNIX_DATE(DATESUB(DAYS, 1, FROM_DAYS(3)))": 2,
    f"CONVERT_TZ({NOON}, 'UTC', 'Europe/Berlin') > '2026-03-02T13:00'": True,
    "ARRAY[ARRAY[5, 6][1], ARRAY[5, 6][-1], ARRAY[5][0], ARRAY[5][2], MAP('a' := 7)['a']]": [
        5,
        6,
        None,
        None,
        7,
    ],
    "ARRAY_JOIN(ARRAY_SORT(ARRAY_DISTINCT(ARRAY[2, 1, 2])), '+')": "1+2",
    "ARRAY_CONTAINS(MAP_KEYS(MAP('a' := 1)), 'a')": True,
    "ARRAY_MAX(MAP_VALUES(MAP('a' := 1, 'b' := 4))) - ARRAY_MIN(ARRAY[3, 2])": 2,
    "ENTRIES(MAP('b' := 1, 'a' := 2), true)[1]->k": "a",
    "TRANSFORM(ARRAY[1, 2], x => TRANSFORM(ARRAY[10, 20], y => x + y))": [[11, 21], [12, 22]],
    "FILTER(ARRAY[1, NULL, 3], (x) => x > 1)": [3],
    "REDUCE(ARRAY[1, 2.5], 0, (sum, x) => sum + x)": 3.5,
    "TO_JSON_STRING(TRANSFORM(FILTER(MAP('a' := 1, 'b' := 2), (k, v) => v > 1),"
    " (k, v) => UCASE(k), (k, v) => -v))": '{"B":-2}',
}


def evaluate(text, height=2, **columns):
    tokens = Tokens(text, Path("test.sql"))
    value = Scope(columns, height, ()).value(parse_expression(tokens))
    assert (tokens.peek().kind, len(value)) == ("end", height)
    return value


def as_doubles(values):
    """A number such as 1.3 is a DECIMAL in ksql, and a float in the cases above."""
    return values.cast(pl.Float64) if values.dtype.is_decimal() else values


@pytest.mark.parametrize(("text", "value"), EXPRESSIONS.items())
def test_expression(text, value):
    for height in (0, 1, 3):
        result = evaluate(text, height)
        assert as_doubles(result).to_list() == [value] * height
        assert result.dtype == evaluate(text).dtype


def test_every_function_has_a_case():
    called = set(re.findall(r"\w+", " ".join(EXPRESSIONS))) | {"ARRAY_LENGTH"}
    assert {name for name in FUNCTIONS if name.isidentifier()} <= called


def test_lambdas_see_their_own_row():
    columns = {"XS": pl.Series([[1, 2], None, [], [3]]), "N": pl.Series([10, 20, 30, 40])}
    for text, values in {
        "TRANSFORM(xs, x => x + n)": [[11, 12], None, [], [43]],
        "FILTER(xs, x => x * 10 > n)": [[2], None, [], []],
        "REDUCE(xs, n, (s, x) => s - x)": [7, 20, 30, 37],
        "ARRAY_LENGTH(xs)": [2, None, 0, 1],
    }.items():
        assert evaluate(text, 4, **columns).to_list() == values


def test_explodes_are_zipped_and_padded(sqlite, tmp_path):
    config = write_process(tmp_path, sqlite)
    (config / "pairs.sql").write_text("""
        CREATE STREAM pairs (`names` STRING, N ARRAY<INT>) WITH (kafka_topic='pairs');
        CREATE STREAM copied AS SELECT p.* FROM pairs AS p WHERE `names` <> 'skip';
        INSERT INTO observations SELECT UCASE(EXPLODE(SPLIT(`names`, ','))) variable,
            EXPLODE(n) + 1 value_numeric FROM copied""")
    given = {"a,b": [1], "c": [2, 3], "d": None, "skip": [9]}
    export(tmp_path, "pairs", *(message(names=names, n=n) for names, n in given.items()))
    load(config)
    rows = stored(sqlite, "VARIABLE", "VALUE_NUMERIC")
    assert set(rows) == {("A", 2), ("B", None), ("C", 3), (None, 4), ("D", None)}


def checked(folder, text):
    (folder / "own.sql").write_text(text)
    script = read_script([*sorted((EXAMPLE / "ksql").iterdir()), folder / "own.sql"], folder)
    check_script(script)
    return script


INSERT = "INSERT INTO observations SELECT"
REFUSALS = {
    f"{INSERT} status type FROM battery b\nLEFT JOIN answers a ON 1 = 1;": "JOIN is not supported",
    f"{INSERT} status type FROM battery\nWINDOW TUMBLING (SIZE 1 HOUR);": "WINDOW is not supported",
    f"{INSERT} status type FROM battery\nGROUP BY status;": "GROUP BY is not supported",
    f"{INSERT}\nCOUNT(*) FROM battery;": "aggregate COUNT is not supported",
    "\nCREATE TABLE t AS SELECT 1 FROM battery;": "CREATE TABLE",
    "\nDROP STREAM battery;": "but found 'DROP'",
    f"{INSERT}\nstatos type FROM battery;": "Did you mean 'STATUS'?",
    f"{INSERT} status type,\ntype variable FROM battery;": "no column TYPE",
    f"{INSERT}\nUPCASE(status) type FROM battery;": "Did you mean 'UCASE'?",
    f"{INSERT}\nUCASE(time) type FROM battery;": "must be VARCHAR, not DOUBLE",
    f"{INSERT}\nanswers[1]->question type FROM responses;": "Did you mean 'QUESTIONID'?",
    f"{INSERT}\nREGEXP_EXTRACT('(?<=a)b', status) type FROM battery;": "look-around",
    f"{INSERT} status type FROM battery WHERE\nstatus = 1;": "mixes VARCHAR and INT",
    f"\n{INSERT} time type FROM battery;": "TYPE is VARCHAR in OBSERVATIONS, not DOUBLE",
    f"\n{INSERT} status typ FROM battery;": "has no column TYP",
    f"\n{INSERT} status type FROM batery;": "Did you mean 'BATTERY'?",
    f"\n{INSERT} * FROM observations;": "feeds on its own rows",
    "\nCREATE STREAM s (a INT) WITH (kafka_topic = 't', format = 'protobuf');": "PROTOBUF",
    f"{INSERT}\n'open FROM battery;": "never closed",
    f"{INSERT}\n\u2018a\u2019 type FROM battery;": "Use plain quotes",
    f"{INSERT}\n{'(' * 5000}": "levels deep",
    f"{INSERT}\n{'1 + ' * 5000}": "levels deep",
    f"{INSERT}\n{'f(' * 5000}": "levels deep",
    f"\nCREATE STREAM s (a {'ARRAY<' * 5000}": "levels deep",
}


@pytest.mark.parametrize(("text", "words"), REFUSALS.items(), ids=range(len(REFUSALS)))
def test_refusal_names_its_line(text, words, tmp_path):
    with pytest.raises(ConfigError) as refusal:
        checked(tmp_path, text)
    assert str(refusal.value).startswith(f"{tmp_path / 'own.sql'}:2: ")
    assert words in str(refusal.value)


def test_what_has_no_effect_is_reported(tmp_path):
    text = "SET 'auto.offset.reset' = 'latest';\nCREATE STREAM idle AS SELECT * FROM battery;"
    assert [(warning.line, warning.cause) for warning in checked(tmp_path, text).warnings] == [
        (1, "'auto.offset.reset' has no effect here."),
        (2, "This query never reaches OBSERVATIONS."),
    ]


def test_arithmetic_binds_as_pythons_does():
    chance = random.Random(1)

    def sum_of(depth):
        if not depth or chance.random() < 0.2:
            return str(chance.randint(-5, 5))
        text = f"{sum_of(depth - 1)} {chance.choice('+-*')} {sum_of(depth - 1)}"
        return f"({text})" if chance.random() < 0.4 else text

    for _ in range(100 * SWEEP):
        text = sum_of(3)
        assert evaluate(text, 1).item() == eval(text)


def test_blanks_comments_and_case_change_nothing():
    chance = random.Random(2)
    gaps = [" ", "\n", "\t", " /* ; ' */ ", " -- it's; \n"]
    for text, value in chance.choices(list(EXPRESSIONS.items()), k=60 * SWEEP):
        pieces = re.split("('[^']*'|`[^`]*`)", text)
        for number in range(0, len(pieces), 2):
            pieces[number] = re.sub(" ", lambda _: chance.choice(gaps), pieces[number].swapcase())
        assert as_doubles(evaluate("".join(pieces), 1)).to_list() == [value]


def test_a_damaged_script_is_accepted_or_refused_with_a_line(tmp_path):
    chance = random.Random(3)
    scripts = [f"{INSERT} TO_JSON_STRING({text}) type FROM responses;" for text in EXPRESSIONS]
    scripts += [text for text in REFUSALS if len(text) < 200]
    scripts = [re.findall(r"'[^']*'|\w+|[-=:|<>!]+|\S", text) for text in scripts]
    words = [word for script in scripts for word in script] + ["answers", "name", "time"] * 20
    lines = []
    for _ in range(150 * SWEEP):
        script = list(chance.choice(scripts))
        at = chance.randrange(len(script))
        script[at : at + chance.randint(0, 1)] = chance.choices(words, k=chance.randint(0, 1))
        try:
            checked(tmp_path, " ".join(script))
        except ConfigError as error:
            lines += [problem.line for problem in error.problems]
    assert lines
    assert None not in lines
