# A template. Its caller gives siteName, partitionNum and tableName.
type: "sqlserver-bulk-import"
description: "Import ${tableName} from ${siteName}"
configuration:
  extract:
    datasource: "${siteName}.yml"
    query: "sql/extract_${tableName}.sql"
  load:
    datasource: "warehouse.yml"
    table: "${tableName}"
    schema: "sql/create_${tableName}.sql"
    extraColumns:
      - {name: "site", type: "VARCHAR(40)", value: "'${siteName}'"}
      - {name: "partition_num", type: "INT", value: "${partitionNum}"}
    partition:
      scheme: "psSite"
      column: "partition_num"
      value: "${partitionNum}"
