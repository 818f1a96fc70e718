# Report tables over the tables that studies/blood_pressure.ini loads. To try them on a few rows:
#   sqlite3 configs/avni/study.db < configs/avni/study.seed.sql
#   redcap-etl run configs/avni/post-etl/reports
processes:
  "post-etl/*":
    connection: sqlite:///study.db
    # To follow each load of the study, use these two instead:
    # connection: airflow://warehouse
    # after: studies.blood_pressure
