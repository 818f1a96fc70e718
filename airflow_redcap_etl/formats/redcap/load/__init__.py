"""The work of the steps. Parsing a DAG never imports it, as it needs the data libraries."""
