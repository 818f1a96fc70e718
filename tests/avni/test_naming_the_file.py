import shutil
from pathlib import Path

from airflow_redcap_etl.catalog import discover, load_process
from airflow_redcap_etl.formats.avni.format import FILE_NAME


def test_the_config_file_stands_for_its_folder(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "configs" / "avni", tmp_path, dirs_exist_ok=True)
    (file,) = tmp_path.rglob(FILE_NAME)
    folder = load_process(file.parent)
    monkeypatch.chdir(file.parent)
    for process in (load_process(file), load_process(FILE_NAME), *discover(file).processes):
        assert (process.id, process.path) == (folder.id, folder.path)
        assert process.job.destination == folder.job.destination
