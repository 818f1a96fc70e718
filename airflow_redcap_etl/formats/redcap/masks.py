"""Two of Polars' operations, for code that calls them on thousands of short columns.

``fill_null`` and ``is_not_null`` each run a query, which takes 50 times as long as these do.
"""

import polars as pl


def is_true(mask: pl.Series) -> pl.Series:
    """Return the mask with false in place of null."""
    if not mask.has_nulls():
        return mask
    return mask.zip_with(mask, pl.Series([False]).new_from_index(0, len(mask)))


def is_present(values: pl.Series) -> pl.Series:
    return is_true(values == values)
