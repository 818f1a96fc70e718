petl:
  jobDir: "jobs"
  datasourceDir: "datasources"

refreshCron: "0 0 22 ? * MON-FRI"
