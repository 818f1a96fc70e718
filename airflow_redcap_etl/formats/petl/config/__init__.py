"""PETL's files: application.yml, datasources and jobs. Nothing here connects."""
