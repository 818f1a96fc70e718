type: "job-pipeline"
description: "Refresh the warehouse"
schedule:
  cron: "${refreshCron}"
configuration:
  jobs:
    - type: "iterating-job"
      description: "Clinics"
      configuration:
        maxConcurrentJobs: 2
        iterations:
          - {siteName: "lakeside", partitionNum: "1"}
          - {siteName: "hilltop", partitionNum: "2"}
        jobTemplate:
          type: "iterating-job"
          configuration:
            iterations:
              - tableName: "patients"
              - tableName: "visits"
            jobTemplate:
              path: "import-table.yml"

    - type: "sql-execution"
      description: "Count visits by month"
      configuration:
        datasource: "warehouse.yml"
        delimiter: ";"
        scripts:
          - "sql/monthly_visits.sql"
