import random

import msgspec
import pytest

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap.project import Project, describe_project, parse_choices
from tests.redcap.pure.designs import design, field, replies


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("1, Yes | 0, No", {"1": "Yes", "0": "No"}),
        ("1,<b>A</b>, or B|2,C|", {"1": "<b>A</b>, or B", "2": "C"}),
        ("1, A |or| B | 2, C", {"1": "A |or| B", "2": "C"}),
        ("Mr. | Dr.", {"Mr.": "Mr.", "Dr.": "Dr."}),
        ("0, None | 1 | 2 | 3, Most", {"0": "None", "1": "1", "2": "2", "3": "Most"}),
        ("", {}),
    ],
)
def test_choices(text, choices):
    assert parse_choices(text) == choices


def test_any_choices_come_back():
    chance, words = random.Random(1), ["Yes", "né", "1", "a, b", "(5%)", "<5", '"x"', "x |or| y"]
    for _ in range(300):
        codes = chance.sample(["0", "1", "-9", "01", "1.5", "a", "A_b"], chance.randint(1, 5))
        choices = {code: chance.choice(words) for code in codes}
        comma, bar = chance.choice([",", ", ", " , "]), chance.choice(["|", " | ", " |\n"])
        assert parse_choices(bar.join(map(comma.join, choices.items()))) == choices


def test_missing_codes_follow_the_choices_even_with_a_comma_in_their_label():
    project = design(field("r", "radio", choices="1, A"), field("t"), missing="NA, No, not asked")
    assert project.fields["r"].choices == {"1": "A", "NA": "No, not asked"}
    assert project.fields["t"].choices == {}


def test_checkbox_columns_are_the_ones_that_redcap_lists():
    given = replies(field("c", "checkbox", choices="A+, Plus | 2, Two"))
    given["field_names"] = [given["field_names"][0] | {"export_field_name": "c___a_"}]
    assert describe_project(**given).fields["c"].boxes == {"A+": "c___a_"}


def test_a_design_survives_json():
    project = design(
        field("x", form="visit"),
        events={"first": ["main", "visit"], "again": ["visit"]},
        repeating=[("first", "visit"), ("again", "")],
        surveys=["visit"],
    )
    stored = msgspec.json.decode(msgspec.json.encode(project), type=Project)
    assert stored == project
    assert (stored.repeating_forms, stored.repeating_events) == (("visit",), ("again",))


@pytest.mark.parametrize(
    "xml", [b"", b"<html>Log in</html>", b"<ODM><Study>", b'<!DOCTYPE a [<!ENTITY b "c">]><ODM/>']
)
def test_an_unreadable_project_xml_is_not_taken_for_a_project_without_repeats(xml):
    with pytest.raises(EtlError, match="project XML cannot be read"):
        describe_project(**replies() | {"xml": xml})


def test_stray_bytes_in_a_label_do_not_spoil_the_xml():
    given = replies(repeating=["main"])
    given["xml"] = b"\xef\xbb\xbf" + given["xml"].replace(b"</ODM>", b"<a>\xa0\x0b</a></ODM>")
    assert describe_project(**given).repeating_forms == ("main",)
