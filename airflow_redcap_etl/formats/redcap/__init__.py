"""REDCap-ETL tasks and workflows."""
