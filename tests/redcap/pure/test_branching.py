"""Branching logic on whole columns, against examples and against a plain reading row by row."""

import json
import operator
import random
import re
from datetime import date

import pytest

from airflow_redcap_etl.formats.redcap.logic import parse_logic, syntax
from airflow_redcap_etl.formats.redcap.logic.branching import Branching
from airflow_redcap_etl.formats.redcap.transform import Decoder
from airflow_redcap_etl.formats.redcap.transform.export import Export
from tests.redcap.pure.designs import design, field, row, schema_of
from tests.support.sweeps import EXHAUSTIVE

EVENTS = {
    "base_arm_1": ("main", "visit"),
    "call_arm_1": ("drug",),
    "week_arm_1": ("visit", "drug"),
    "extra_arm_1": ("visit", "drug"),
    "base_arm_2": ("main", "visit"),
}
REPEATS = [("call_arm_1", "drug"), ("week_arm_1", "drug"), ("extra_arm_1", "")]
FORMS = {"a": "main", "b": "visit", "box": "visit", "c": "drug"}
VISITS = design(
    *(field(n, "checkbox" if n == "box" else "text", f, choices="1, x") for n, f in FORMS.items()),
    events=EVENTS,
    repeating=REPEATS,
    missing="UNK, Unknown | -9, Refused",
)
CLASSIC = design(
    field("a"),
    field("b", validation="number_comma_decimal"),
    field("box", "checkbox", choices="-1, x | B, y"),
    field("secret"),
    missing="UNK, Unknown | -9, Refused",
)


def export_of(project, rows):
    schema = schema_of(project, "TABLE,t,id,ROOT\nFIELD,a,string")
    blank = {name: "" for each in rows for name in each}
    page = Decoder(schema, list(blank)).decode(json.dumps([blank | each for each in rows]).encode())
    return Export(schema, [page])


def shows(logic, **values):
    blank = {"a": "", "b": "", "box____1": "", "box___b": "", "main_complete": ""}
    export = export_of(CLASSIC, [row("7", **blank | values)])
    branching = Branching(CLASSIC, {"secret": logic}, blank)
    assert branching.unevaluated() == {}
    return not branching.hidden(export, CLASSIC.fields["secret"].form, export.rows["row"])[
        "secret"
    ].item()


@pytest.mark.parametrize(
    ("logic", "values"),
    [
        ("[a] = 1 and [a] = '1.0' and [a] <> ''", {"a": "01"}),
        ("[a] = '' and [a] = 'NaN' and [a] <> 0 and !([a] < 5) and !([a] >= 0) and ![a]", {}),
        ("[a] > '9' and [b] = 1.5 and [a] * [b] = 15 and [a] / 0 = ''", {"a": "10", "b": "1,5"}),
        ("[a] > '2024-01-31' and !([a] > 1) and !([a] < 1)", {"a": "2024-02-01"}),
        ("[a] = -9 and !([a] < 0) and [a] + 1 = '' and isblankormissingcode([a])", {"a": "-9"}),
        ("[box(-1)] = '0' and [box(B)] and [main_complete] = '0'", {"box___b": "1"}),
        ("[event_1_arm_1][a] = 'x' and [record_id] = 7 and [record-name] = 7", {"a": "x"}),
        ("round([a], 2) = 1.01 and roundup([a]) = 2 and rounddown([a], 1) = 1", {"a": "1.005"}),
        ("round(-2.5) = -3 and mod(-7, 3) = -1 and 2^3 = 8 and sqrt(-1) = '' and abs(-2) = 2", {}),
        ("round(log(100, 10), 6) = 2 and log(exponential(0)) = 0", {}),
        ("sum([a], 2, 4) = 6 and mean([a], 2, 4) = 3 and sum([a]) = '' and min([a], 2) = 2", {}),
        ("median(1, 2, 9) = 2 and stdev(1, 2, 3) = 1 and max(1, 2) = 2", {}),
        ("contains([a], 'LO') and find('l', [a]) = 3 and find('z', [a]) = 0", {"a": "Héllo"}),
        ("starts_with([a], 'h') and ends_with([a], 'O') and not_contain([a], '.')", {"a": "Ho"}),
        ("left([a], 2) = 'ab' and right([a], 1) = 'd' and mid([a], 2, 2) = 'bc'", {"a": "abcd"}),
        ("concat(upper([a]), 1 + 1, lower(trim(' X '))) = 'É2x' and length([a]) = 1", {"a": "é"}),
        ("isnumber([a]) and !isinteger([a]) and isinteger('-3') and !isnumber('inf')", {"a": ".5"}),
        ("datediff([a], '2024-01-01', 'd') = 31 and month([a]) = 2", {"a": "2024-02-01"}),
        ("datediff([a], '2024-01-01', 'h', 'dmy', true) = -12.5", {"a": "2024-01-01 12:30"}),
        ("datediff('08:00', [a], 'm') = 90 and datediff([b], [a], 'y') = ''", {"a": "09:30"}),
        ("year([a]) = '' and day('2024-02-29') = 29", {"a": "2023-02-29"}),
    ],
)
def test_redcaps_rules(logic, values):
    assert shows(logic, **values)
    assert not shows(f"not ({logic})", **values)


def test_logic_that_cannot_be_evaluated_hides_nothing_and_says_why():
    export = export_of(VISITS, [row("1", "base_arm_1", a="", b="", c="")])
    for logic, reason in {
        "[a] = ": "syntax",
        "[gone] = 1": "the field 'gone'",
        "[box] = 1": "names no value",
        "[box(2)] = 1": "names no value",
        "[box(1)] = 1": "does not export",
        "[a:label] = 'x'": "more than the value",
        "[later_arm_1][a] = 1": "names an event",
        "[user-name] = 'x'": "[user-name]",
        "[week_arm_1][c] = 1": "which instance of 'drug'",
        "datediff([a], 'today', 'y') > 18": "the day",
        "datediff([a], '01-31-2020', 'y', 'mdy') > 18": "year-month-day",
        "custom([a])": "'custom'",
        "if([a], 1)": "wrong arguments",
        "+".join(["[a]"] * 2000): "too long",
    }.items():
        branching = Branching(VISITS, {"b": logic, "a": "// none"}, ["a", "b", "c"])
        assert list(branching.unevaluated()) == ["b"]
        assert reason in branching.unevaluated()["b"]
        assert branching.hidden(export, VISITS.fields["b"].form, export.rows["row"]) == {}


TEXTS = [
    "",
    "",
    "0",
    "1",
    "01",
    "2",
    "10",
    "-9",
    "1.5",
    "UNK",
    "a",
    "B",
    "2024-01-31",
    "2023-12-01",
]
OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATORS |= {"+": operator.add, "-": operator.sub, "*": operator.mul}


def instrument_of(event, form):
    return form if (event, form) in REPEATS else ""


def repeats(event, form):
    return (event, form) in REPEATS or (event, "") in REPEATS


def random_records(rng):
    """Return each record's cells, by event, instrument and instance."""
    records = []
    for _ in range(12):
        places = {}
        for event, forms in EVENTS.items():
            for form in forms:
                for n in rng.sample([1, 2, 3, 10], 2) if repeats(event, form) else [""]:
                    if rng.random() < 0.7:
                        cells = places.setdefault((event, instrument_of(event, form), n), {})
                        cells |= {x: rng.choice(TEXTS) for x in "abc" if FORMS[x] == form}
                        cells |= {"box___1": rng.choice(["", "0", "1"])} if form == "visit" else {}
        records.append(places)
    return records


def random_logic(rng, depth):
    def part():
        return random_logic(rng, depth - 1)

    if depth == 0:
        if rng.random() < 0.3:
            return f"'{rng.choice(TEXTS)}'"
        relative = [f"[{word}-event-name]" for word in ("previous", "next", "first", "last")]
        event = rng.choice([""] * 8 + relative + [f"[{name}]" for name in EVENTS])
        words = ("previous", "next", "first", "last", "current")
        instance = rng.choice([""] * 5 + ["[1]", "[2]", *(f"[{word}-instance]" for word in words)])
        return f"{event}[{rng.choice(['a', 'b', 'c', 'box(1)'])}]{instance}"
    return rng.choice(
        [
            lambda: f"({part()} {rng.choice(['=', '<>', '=', '<>', *OPERATORS])} {part()})",
            lambda: f"({part()} {rng.choice(['=', '<>', '=', '<>', *OPERATORS])} {part()})",
            lambda: f"({part()} {rng.choice(['and', 'or'])} {part()})",
            lambda: f"(not {part()})",
            lambda: f"if({part()}, {part()}, {part()})",
            lambda: f"{rng.choice(['sum', 'max', 'contains'])}({part()}, {part()})",
            lambda: f"datediff({part()}, {part()}, 'd', true)",
        ]
    )()


def cell(node, places, here):
    form, event = FORMS[node.name], node.event or here[0]
    if isinstance(event, syntax.SmartVariable):
        names = list(EVENTS)
        arm = [e for e in names if e[-1] == here[0][-1] and form in EVENTS[e]]
        word = event.name.split("-")[0]
        if word in ("previous", "next"):
            side = operator.lt if word == "previous" else operator.gt
            arm = [e for e in arm if side(names.index(e), names.index(here[0]))]
        event = arm[-1 if word in ("previous", "last") else 0] if arm else None
    instrument = instrument_of(event, form)
    found = {n or 1: cells for (e, i, n), cells in places.items() if (e, i) == (event, instrument)}
    current = (here[2] or 1) if repeats(event, form) else 1
    number = node.instance or current
    if isinstance(number, syntax.SmartVariable):
        numbers = {"previous": current - 1, "current": current, "next": current + 1}
        numbers |= {"first": min(found, default=0), "last": max(found, default=0)}
        number = numbers[number.name.split("-")[0]]
    if node.code:
        return found.get(number, {}).get("box___1") or "0"
    return found.get(number, {}).get(node.name, "")


def number_of(text):
    return float(text) if re.fullmatch(r"-?[0-9.]+", text) else None


def text_of(number):
    return "" if number is None else repr(float(number)).removesuffix(".0")


def is_true(text):
    return text != "" and number_of(text) != 0


def reference(node, places, here):
    """Return the value as text."""
    operands = syntax.children(node)
    texts = [reference(each, places, here) for each in operands]
    amounts = [
        "" if isinstance(each, syntax.FieldReference) and text in ("UNK", "-9") else text
        for each, text in zip(operands, texts, strict=True)
    ]
    numbers = [number for number in map(number_of, amounts) if number is not None]
    match node:
        case syntax.Text(text):
            return text
        case syntax.FieldReference():
            return cell(node, places, here)
        case syntax.Not():
            return text_of(not is_true(texts[0]))
        case syntax.Logical(word):
            return text_of((all if word == "and" else any)(map(is_true, texts)))
        case syntax.Comparison("=" | "<>" as symbol):
            left, right = (text if number_of(text) is None else float(text) for text in texts)
            return text_of((left == right) == (symbol == "="))
        case syntax.Comparison(symbol) if numbers:
            return text_of(len(numbers) == 2 and OPERATORS[symbol](*numbers))
        case syntax.Comparison(symbol):
            return text_of(all(amounts) and OPERATORS[symbol](*amounts))
        case syntax.Arithmetic(symbol):
            return text_of(OPERATORS[symbol](*numbers) if len(numbers) == 2 else None)
        case syntax.Call("if"):
            return texts[1 if is_true(texts[0]) else 2]
        case syntax.Call("contains"):
            return text_of(texts[1].lower() in texts[0].lower())
        case syntax.Call("datediff"):
            days = [date.fromisoformat(t) for t in texts[:2] if re.fullmatch(r"\d+-\d+-\d+", t)]
            return text_of((days[1] - days[0]).days if len(days) == 2 else None)
        case syntax.Call(name):
            return text_of({"sum": sum, "max": max}[name](numbers) if numbers else None)
    return ""


@pytest.mark.parametrize("seed", range(20 if EXHAUSTIVE else 1))
def test_whole_columns_agree_with_a_reading_row_by_row(seed):
    rng = random.Random(seed)
    records = random_records(rng)
    places = [(n, here) for n, record in enumerate(records) for here in record]
    export = export_of(
        VISITS, [row(str(n), *map(str, here), **records[n][here]) for n, here in places]
    )
    telling = 0
    for _ in range(250):
        name, logic = rng.choice("abc"), random_logic(rng, rng.choice([0, 1, 1, 2, 3]))
        branching = Branching(VISITS, {name: logic}, ["a", "b", "c", "box___1"])
        if branching.unevaluated():
            assert re.search("which instance|year-month-day", branching.unevaluated()[name])
            continue
        holds = [name in records[n][here] for n, here in places]
        tree = parse_logic(logic)
        expected = [
            not is_true(reference(tree, records[n], here))
            for (n, here), is_held in zip(places, holds, strict=True)
            if is_held
        ]
        found = branching.hidden(export, VISITS.fields[name].form, export.rows["row"].filter(holds))
        assert found[name].to_list() == expected, logic
        telling += len(set(expected)) == 2
    assert telling > 30
