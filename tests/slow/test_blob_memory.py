import pytest

from tests.databases.blobs import SHORT_ROWS, create_documents, fill_documents
from tests.epts.helpers import write
from tests.petl.trees import Tree, import_job
from tests.support.memory import peak_megabytes


def petl(folder, source, target):
    tree = Tree(folder / "petl")
    tree.connect(source=source, target=target)
    tree.sql(query="SELECT * FROM document ORDER BY id")
    job = import_job(table="document")
    del job["configuration"]["load"]["schema"]
    return tree.job(job)


def epts(folder, source, target):
    return write(folder, source, target, "document")


@pytest.mark.parametrize("config", [petl, epts])
def test_long_blobs_stay_under_600_megabytes(database, new_database, tmp_path, config):
    target = new_database(database.kind)
    fill_documents(database, 120, 5_000_000)
    create_documents(target)

    peak = peak_megabytes("run", config(tmp_path, database, target))

    print(f"{peak:.0f} MB")
    assert peak < 600
    copied = target.rows("SELECT COUNT(*), SUM(LENGTH(body)) FROM document")
    assert copied == [(SHORT_ROWS + 120, 10 * SHORT_ROWS + 600_000_000)]
