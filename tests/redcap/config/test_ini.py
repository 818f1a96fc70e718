import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from airflow_redcap_etl.formats.redcap.config.ini import parse_ini


def plain(entries):
    return {k: e.value if isinstance(e.value, str) else plain(e.value) for k, e in entries.items()}


def parse(text):
    problems = []
    return plain(parse_ini(text, Path("a.ini"), problems)), problems


@pytest.fixture(autouse=True)
def site(monkeypatch):
    monkeypatch.setenv("SITE", "north")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("x y ; note", "x y"),
        ("x;note", "x"),
        ("Yes", "1"),
        ("off", ""),
        ('"no"', "no"),
        ("007", "007"),
        (r"'a\"b;${SITE}'", r"a\"b;${SITE}"),
        (r'"a\"b\\c\:d"', r'a"b\c\:d'),
        (r'"C:\logs\"', "C:\\logs\\"),
        ('"one\ntwo"', "one\ntwo"),
        ('"x" y "z"', "xyz"),
        (r'${SITE}_"${SITE}\${SITE}"', "north_north${SITE}"),
        ("E_ALL", "E_ALL"),
        ("say no", "say no"),
    ],
)
def test_values(written, value):
    assert parse(f"a = {written}\nb = 2\n") == ({"a": value, "b": "2"}, [])


@pytest.mark.parametrize("written", ["p&w", "/^0$/", "a|b", "it's", "varchar(40)", "[a] = '1'"])
def test_what_php_would_compute_or_refuse_is_taken_as_written(written):
    values, problems = parse(f"a = {written} ; note\nb = 'x'\n")
    assert values == {"a": written, "b": "x"}
    assert [(p.line, p.key, p.is_warning) for p in problems] == [(1, "a", True)]


@pytest.mark.parametrize("written", ["'it''s'", "${NOT_SET_ANYWHERE}its"])
def test_text_that_vanishes_as_in_php_is_warned_of(written):
    values, [problem] = parse(f"a = {written}")
    assert values == {"a": "its"}
    assert problem.is_warning


def test_a_hash_after_a_value_is_part_of_it_with_a_warning():
    values, [problem] = parse("a = x # note")
    assert values == {"a": "x # note"}
    assert "Start a comment with ';'" in problem.fix


def test_hash_lines_are_comments():
    assert parse('# (x)\n# a = "1\n2"\n# it\'s = "open\nb = 2') == ({"b": "2"}, [])


def test_reading_goes_on_after_an_error():
    values, problems = parse('[one\na = ${}\nb = 1\nstray\nc = "open\n')
    assert values["b"] == "1"
    assert [(p.line, p.is_warning) for p in problems] == [
        (1, False),
        (2, False),
        (4, True),
        (5, False),
    ]


def generated_file(chance):
    def some(parts, most=5):
        return "".join(chance.choices(parts, k=chance.randint(1, most)))

    bare = [*"xy0179 #@%[]{}<>\\:/.-,*é", "$x", "${SITE}", "\t"]
    inner = [*"xy 1;=&|(!#é\n\t", "\\\\", "\\n", "\\:", "$x", "${SITE}", "no", "\\$"]

    def piece():
        return chance.choice(
            [some(bare), "'" + some([*inner, '"']) + "'", '"' + some([*inner, "'", '\\"']) + '"']
        )

    def line():
        word = chance.choice(["true", "On", "YES", "false", "off", "No", "none", "null", ""])
        value = chance.choice([word, piece(), piece(), piece() + piece() + piece()])
        key = chance.choice(["a", "b", "c_d", " e f", "g.h", "m[]", "m[k]"])
        assignment = (
            key + chance.choice(["=", " = ", " =\t"]) + value + chance.choice(["", " ", " ;c"])
        )
        section = chance.choice(["[s]", "[t u]", '["v"]', "[s] ; c"])
        return chance.choice([assignment] * 5 + [section, "", "; a = 'b", "# note"])

    return "".join(line() + "\n" for _ in range(chance.randint(1, 5)))


@pytest.mark.skipif(not shutil.which("php"), reason="PHP is not installed")
def test_generated_files_read_as_in_php():
    chance = random.Random(1)
    texts = [generated_file(chance) for _ in range(3000)]
    script = """
        $read = fn($text) => @parse_ini_string($text, true);
        echo json_encode(array_map($read, json_decode(fgets(STDIN))), JSON_FORCE_OBJECT);
    """
    done = subprocess.run(
        ["php", "-r", script], input=json.dumps(texts), capture_output=True, text=True, check=True
    )
    compared = 0
    for text, expected in zip(texts, json.loads(done.stdout).values(), strict=True):
        values, problems = parse(text)
        if expected is not False and not any("taken as written" in p.cause for p in problems):
            assert values == expected, text
            compared += 1
    assert compared > 2000


def test_any_text_gives_values_or_problems_with_true_lines():
    chance = random.Random(2)
    for _ in range(3000):
        text = "".join(chance.choices("ab =\n\"'[];#${}\\&(\t", k=chance.randint(1, 30)))
        _, problems = parse(text)
        assert all(1 <= problem.line <= text.count("\n") + 1 for problem in problems), text
