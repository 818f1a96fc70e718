"""A page's rows are freed as soon as it is committed."""

import gc

import polars as pl

from tests.epts.helpers import PEOPLE, create, item, run, write


def test_no_page_waits_for_the_garbage_collector(new_database, database, tmp_path):
    """A load collects so rarely that frames in a reference cycle would pile up."""
    people = [(n, f"p{n}", "Ann" if n % 2 else None, None) for n in range(1, 7)]
    visits = [(n, f"v{n}", n + 1) for n in range(1, 7)]
    source = create(new_database("sqlite"), *PEOPLE, person=people, visit=visits)
    create(database, PEOPLE[0].replace("(40)", "(40) NOT NULL"), PEOPLE[1])
    failing = {"dstField": "uuid", "transformer": "STRING_TRANSFORMER((@uuid).substring(@id))"}
    items = "person", item("visit", {"tableName": "visit", "mapping": failing})
    config = write(tmp_path, source, database, *items, operation={"processingBatch": 2})
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        outcomes = run(config)
        gc.collect()
        kept = [each for each in gc.garbage if isinstance(each, pl.DataFrame | pl.Series)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert [outcomes[table]["rejected"] for table in ("person", "visit")] == [3, 5]
    assert [each for each in kept if len(each) in (1, 2)] == []
