from dataclasses import replace

import pytest

from airflow_redcap_etl.catalog import discover, formats, load_process
from airflow_redcap_etl.core.errors import ConfigError

WORKFLOW = "db_connection = SQLite:a.db\n[one]\ntask_config_file = part.ini\n"
PART = "redcap_api_url = airflow://a\ntransform_rules_source = 3\n"


def found(path, **options):
    catalog = discover(path, **options)
    return [process.id for process in catalog.processes], [path.name for path in catalog.broken]


def test_an_id_is_the_path_below_the_settings_file(folder):
    root = folder("a.ini", "studies/Étude 2.INI", "studies/v1.2.ini", settings="")
    assert found(root) == (["a", "studies.v1.2", "studies.Étude_2"], [])
    assert found(root / "studies")[0] == ["studies.v1.2", "studies.Étude_2"]


def test_an_id_is_the_same_from_any_directory(folder, monkeypatch):
    monkeypatch.chdir(folder("studies/a.ini", settings="") / "studies")
    assert load_process("a.ini").id == load_process("../studies/a.ini").id == "studies.a"


def test_a_clash_breaks_both_and_no_other(folder):
    root = folder("x/a.ini", "y/a.ini", "b.ini")
    assert found(root) == (["b"], ["a.ini", "a.ini"])
    assert found(root, only_id="a") == ([], ["a.ini", "a.ini"])
    assert str(root / "y/a.ini") in str(discover(root).broken[root / "x/a.ini"])


def test_other_files_are_passed_over_but_a_broken_config_is_not(folder):
    files = {
        "php.ini": "[PHP]\nmemory_limit = 1G",
        "package.json": '{"workflow": "x", "db_connection": "y"',
        "comma.json": '{"redcap_api_url": "airflow://a",}',
    }
    assert found(folder("a.ini", ".old/b.ini", "a.ini.bak", files=files)) == (["a"], ["comma.json"])


@pytest.mark.parametrize(("name", "said"), [("php.ini", "known format"), ("b.ini", "not exist")])
def test_a_named_file_must_be_a_config(folder, name, said):
    path = folder(files={"php.ini": "a = 1"}) / name
    with pytest.raises(ConfigError, match=said):
        load_process(path)
    assert said in str(discover(path).broken[path])


def test_an_included_file_is_no_process_unless_enabled(folder):
    assert found(folder("part.ini", files={"all.ini": WORKFLOW})) == (["all"], [])
    assert found(folder(settings="processes: {part.ini: {enabled: true}}")) == (["all", "part"], [])
    assert found(folder(settings="processes: {all.ini: {enabled: false}}")) == ([], [])


def test_an_incomplete_file_is_an_error_only_if_nothing_includes_it(folder):
    assert found(folder(files={"part.ini": PART})) == ([], ["part.ini"])
    assert found(folder(files={"all.ini": WORKFLOW})) == (["all"], [])


def test_breaking_a_workflow_does_not_set_its_parts_loose(folder):
    root = folder("part.ini", files={"all.ini": WORKFLOW + "batch_size = x"})
    assert found(root) == ([], ["all.ini"])


def test_files_that_include_each_other_are_reported(folder):
    files = {"all.ini": WORKFLOW, "part.ini": WORKFLOW.replace("part", "all")}
    assert found(folder(files=files)) == ([], ["all.ini", "part.ini"])


def test_a_link_to_a_parent_folder_is_walked_once(folder):
    root = folder("x/a.ini")
    (root / "x/loop").symlink_to(root)
    assert found(root) == (["a"], [])


def test_a_dangling_link_is_reported(folder):
    root = folder("a.ini")
    (root / "b.ini").symlink_to(root / "gone.ini")
    assert found(root) == (["a"], ["b.ini"])


def test_only_id_compiles_nothing_else(folder):
    root = folder(
        "a.ini", "b.ini", files={"c.ini": PART}, settings="processes: {b.ini: {dag_id: z}}"
    )
    assert found(root, only_id="z") == (["z"], [])
    assert found(root, only_id="b") == ([], [])
    assert found(root, only_id="c") == ([], ["c.ini"])


def test_a_fault_in_a_format_hides_no_other_config_and_quotes_nothing(folder, monkeypatch):
    def compile(path, process_id, settings):
        if process_id == "a":
            raise ValueError("hunter2")
        return formats.REDCAP.compile(path, process_id, settings)

    monkeypatch.setattr(formats, "FORMATS", [replace(formats.REDCAP, compile=compile)])
    root = folder("a.ini", "b.ini")
    assert found(root) == (["b"], ["a.ini"])
    assert "hunter2" not in str(discover(root).broken)
