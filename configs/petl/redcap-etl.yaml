# Two invented clinics, loaded into one warehouse. All three are SQLite files in this folder:
#   sqlite3 lakeside.db < lakeside.seed.sql; sqlite3 hilltop.db < hilltop.seed.sql
#   redcap-etl run jobs/refresh-warehouse.yml
defaults:
  timezone: America/Port-au-Prince   # of the job's own cron
processes:
  "jobs/refresh-warehouse.yml":
    dag_id: petl.refresh-warehouse
