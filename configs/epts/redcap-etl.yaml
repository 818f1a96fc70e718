# Two epts-etl processes on SQLite. Make their databases first:
#   sqlite3 clinic.db < clinic.seed.sql; sqlite3 central.db < central.seed.sql
defaults:
  tags: [epts]

processes:
  "merge_clinic.json": {dag_id: epts.merge_clinic}
  "visit_report.json": {dag_id: epts.visit_report}
