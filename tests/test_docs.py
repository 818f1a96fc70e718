"""The manual's examples run as written, and its links and cited tests exist."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from airflow_redcap_etl import run
from airflow_redcap_etl.catalog.formats import FORMATS
from airflow_redcap_etl.catalog.projects import PROJECTS
from airflow_redcap_etl.catalog.settings import build_settings, has_setting
from airflow_redcap_etl.catalog.settings_file import read_settings_file
from airflow_redcap_etl.cli import app
from airflow_redcap_etl.demo.server import RedcapServer
from airflow_redcap_etl.demo.study import TOKEN, study
from airflow_redcap_etl.formats.redcap.config import read_workflow
from airflow_redcap_etl.formats.redcap.rules import parse_rules
from tests.support.configs import task, write_task
from tests.support.loads import clinic, load
from tests.support.reader import Reader, blocks, commands
from tests.support.sweeps import EXHAUSTIVE

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
TUTORIAL = DOCS / "tutorial" / "README.md"
EXAMPLES = {
    "run-epts-etl": "epts",
    "run-petl": "petl",
    "run-avni": "avni",
    "run-radar-base": "radar",
}
SAMPLE_URL, OWN_URL = "http://127.0.0.1:8765/api/", "https://redcap.example.org/api/"
WAREHOUSE = "postgresql://etl@db.example.org/research"
# The pages below have tests of their own. All others start from the tutorial's loaded study.
OWN_TESTS = {"README", "move-in", "move-in-from-the-module", "get-alerts", *EXAMPLES}
WITH_COMMANDS = [
    page
    for page in PAGES
    if page.stem not in OWN_TESTS
    and any(kind in ("sh", "console", "python") for kind, _ in blocks(page))
    and page.parent != DOCS  # those are for contributors
    and page.stem != "deploy"  # it has none of our commands
]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def examples(language):
    return [text for page in PAGES for kind, text in blocks(page) if kind == language]


@pytest.fixture(scope="module")
def sample_url():
    with RedcapServer(study()) as server:
        yield server.url


@pytest.fixture(scope="module")
def loaded_study(sample_url, tmp_path_factory):
    """The tutorial's folder after its first load."""
    folder = tmp_path_factory.mktemp("loaded")
    settings = next(text for kind, text in blocks(TUTORIAL) if kind == "yaml")
    (folder / "redcap-etl.yaml").write_text(settings.replace(SAMPLE_URL, sample_url))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REDCAP_TOKEN", TOKEN)
        assert run(folder / "heart").succeeded
    return folder


@pytest.fixture
def reader(sample_url, tmp_path, monkeypatch, capsys):
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    stand_ins = {SAMPLE_URL: sample_url, OWN_URL: sample_url, "your-token": TOKEN}
    with Reader(monkeypatch, capsys, stand_ins | {WAREHOUSE: "sqlite:///data"}) as reader:
        yield reader


@pytest.fixture
def after_tutorial(reader, loaded_study, monkeypatch):
    shutil.copytree(loaded_study, ".", dirs_exist_ok=True)
    reader.stand_ins["../configs"] = ".."
    for name in ("REDCAP_TOKEN", "HEART_TOKEN", "SLEEP_TOKEN"):
        monkeypatch.setenv(name, TOKEN)
    return reader


def test_the_readme(reader):
    reader.follow(ROOT / "README.md")
    assert reader.type("sqlite3 heart.db 'SELECT count(*) FROM enrollment'") == "120\n"
    assert reader.dags == {"heart"}


def test_the_tutorial(reader):
    reader.runs_airflow = True
    reader.follow(TUTORIAL)
    assert Path("heart.xlsx").exists()
    assert Path("paper1", "vitals.dta").exists()


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=name_of)
def test_a_page_that_follows_the_tutorial(page, request):
    if EXHAUSTIVE or any(kind == "python" for kind, _ in blocks(page)):
        request.getfixturevalue("after_tutorial").follow(page)
        return
    # Running these takes seconds, so by default their commands are only parsed.
    typed = [line for block in blocks(page) for line, _ in commands(*block)]
    for line in (line for line in typed if line.startswith("redcap-etl ")):
        name, *arguments = shlex.split(line.partition(" > ")[0], comments=True)[1:]
        app.commands[name].make_context(name, arguments)


def test_getting_alerts(after_tutorial, mailbox):
    after_tutorial.stand_ins["smtp://mail.example.org:25"] = mailbox.url
    after_tutorial.follow(DOCS / "how-to" / "get-alerts.md")
    assert [message["To"] for message in mailbox.messages] == ["data-team@example.org"]


def test_moving_in(reader, redcap, sqlite, tmp_path):
    project, old = redcap.serve(clinic()), Path.cwd() / "old"
    load(write_task(tmp_path / "original.ini", project, sqlite))
    names = sqlite.rows("SELECT name FROM sqlite_master WHERE type = 'table'")
    ours = [name for (name,) in names if name.startswith("_etl_")]
    sqlite.execute(*(f"DROP TABLE {name}" for name in ours))  # REDCap-ETL makes none of these
    write_task(old / "study.ini", project, sqlite)
    Path("crontab.txt").write_text(f"0 2 * * * redcap_etl.php {old}/study.ini\n")
    reader.stand_ins |= {"/opt/redcap-etl/config": str(old), WAREHOUSE: sqlite.url}
    reader.follow(DOCS / "how-to" / "move-in.md")
    assert "0 2 * * *" in (old / "redcap-etl.yaml").read_text()


def test_moving_in_from_the_module(reader, redcap, sqlite):
    stored = {"name": "study", "properties": task(redcap.serve(clinic()), sqlite)}
    Path("module.json").write_text(json.dumps(stored))
    reader.follow(DOCS / "how-to" / "move-in-from-the-module.md")
    assert len(list(Path("airflow-etl", "configs").glob("*.json"))) == 1


@pytest.mark.parametrize(("name", "folder"), EXAMPLES.items())
def test_trying_another_format(name, folder, reader):
    ignored = shutil.ignore_patterns("*.db*")
    shutil.copytree(ROOT / "configs" / folder, Path("configs", folder), ignore=ignored)
    reader.follow(DOCS / "how-to" / f"{name}.md")
    assert "failed" not in reader.type("redcap-etl status .")


def test_settings(tmp_path):
    models = [each.settings for each in (*FORMATS, PROJECTS)]
    for text in examples("yaml"):
        (file := tmp_path / "redcap-etl.yaml").write_text(text)
        found = read_settings_file(file)
        for entry in (*found.entries, *(project.entry for project in found.projects.values())):
            fitting = [m for m in models if all(has_setting(m, name) for name in entry.settings)]
            assert fitting, text
            assert build_settings(fitting[0], entry.settings.values())


def test_configs_and_rules(tmp_path, monkeypatch):
    for text in examples("ini"):
        for name in re.findall(r"\$\{(\w+)}", text):
            monkeypatch.setenv(name, "A" * 32)
        (file := tmp_path / "study.ini").write_text(text)
        assert read_workflow(file, {}).warnings == ()
    for text in examples(""):
        assert parse_rules(text, None).problems == ()


def links_of(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def test_links_lead_somewhere():
    def exists(target, anchor):
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]

    links = [(page, *link) for page in (*PAGES, ROOT / "CHANGELOG.md") for link in links_of(page)]
    assert [f"{name_of(p)}: {to.name}#{at}" for p, to, at in links if not exists(to, at)] == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links_of(index)} == {index}


def test_cited_tests_exist():
    code = "\n".join(f"{path.stem}\n{path.read_text()}" for path in ROOT.glob("tests/**/*.py"))
    cited = {name for page in PAGES for name in re.findall(r"\btest_[a-z]\w+", page.read_text())}
    assert cited - set(re.findall(r"\btest_\w+", code)) == set()


def test_the_toy_format_is_shown_as_it_is():
    toy = (ROOT / "tests/contract/toy.py").read_text()
    assert len(toy.splitlines()) < 100
    assert any(toy[toy.index("class ToySettings") :] in page.read_text() for page in PAGES)
