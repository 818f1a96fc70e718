import pytest

TASK = "redcap_api_url = airflow://a\ntransform_rules_source = 3\ndb_connection = SQLite:a.db\n"


@pytest.fixture
def folder(tmp_path):
    """Writes whole REDCap tasks under the given names, other files, and a settings file."""

    def write(*tasks, files=None, settings=None):
        everything = dict.fromkeys(tasks, TASK) | (files or {}) | {"redcap-etl.yaml": settings}
        for name, text in everything.items():
            if text is not None:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
        return tmp_path

    return write
