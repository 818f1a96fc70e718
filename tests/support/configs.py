"""Writes REDCap-ETL config files. A property set to None is left out."""

import json

import yaml


def task(project=None, database=None, *, rules=None, **properties):
    """A task's properties. Without ``rules`` (their text), rules are generated."""
    base = {}
    if project:
        base |= {"redcap_api_url": project.url, "data_source_api_token": project.token}
        base |= {"transform_rules_source": 1 if rules else 3}
    if database:
        base |= {"db_connection": database.db_connection}
    merged = base | {"transform_rules_text": rules} | properties
    return {key: value for key, value in merged.items() if value is not None}


def write_task(path, project=None, database=None, *, settings=None, **properties):
    """``write_task(tmp_path / "study.ini", study, sqlite, batch_size=2)``; or a ``.json`` file."""
    values = task(project, database, **properties)
    return _write(path, values, _ini(values), settings)


def write_workflow(path, tasks, database=None, *, settings=None, **properties):
    """``write_workflow(path, {"a": task(study_a), "b": task(study_b)}, sqlite)``."""
    shared = task(None, database, **{"workflow_name": path.stem} | properties)
    sections = "".join(f"\n[{name}]\n{_ini(values)}" for name, values in tasks.items())
    document = {"workflow": {"global_properties": shared, "tasks": tasks}}
    return _write(path, document, _ini(shared) + sections, settings)


def _write(path, document, ini, settings):
    """``settings`` become the defaults of a ``redcap-etl.yaml`` beside the config."""
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(document, indent=2, default=str) if path.suffix == ".json" else ini
    path.write_text(text, encoding="utf-8")
    if settings is not None:
        (path.parent / "redcap-etl.yaml").write_text(yaml.safe_dump({"defaults": settings}))
    return path


def _ini(values):
    return "".join(f"{key} = {_ini_value(value)}\n" for key, value in values.items())


def _ini_value(value):
    if isinstance(value, int):
        return int(value)
    return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'
