"""Avni's post-ETL sync: report tables that an organisation's own SQL keeps up to date."""
