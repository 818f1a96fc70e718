"""The generated pages of the manual say what the code says."""

from typing import Annotated

import click
import pytest
from msgspec import Struct

from airflow_redcap_etl.core.described import described
from scripts.reference import PAGES, commands, settings
from scripts.reference.markdown import UndescribedError


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_the_page_is_up_to_date(path):
    assert path.read_text(encoding="utf-8") == PAGES[path](), "Run scripts/write-reference."


def test_a_nested_setting_without_a_description_is_refused(monkeypatch):
    class Inner(Struct):
        bare: int = 1

    class Outer(Struct):
        inner: Annotated[Inner | None, described("It holds more.")] = None

    monkeypatch.setattr(settings, "ExportSettings", Outer)
    with pytest.raises(UndescribedError, match=r"'inner\.bare' needs a description"):
        settings.page()


def test_an_option_without_a_description_is_refused(monkeypatch):
    monkeypatch.setattr(commands, "app", app := click.Group())

    @app.command()
    @click.option("--bare", is_flag=True)
    def tidy(bare):
        """Tidy up."""

    with pytest.raises(UndescribedError, match="'--bare' of the command 'tidy' needs"):
        commands.page()
