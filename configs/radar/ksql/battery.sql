CREATE STREAM battery (
    projectId VARCHAR KEY, userId VARCHAR KEY, sourceId VARCHAR KEY,
    time DOUBLE, batteryLevel DOUBLE, isPlugged BOOLEAN, status VARCHAR
) WITH (kafka_topic = 'android_phone_battery_level', format = 'avro');

INSERT INTO observations WITH (QUERY_ID = 'battery_to_observations')
SELECT projectId AS project, userId AS subject, sourceId AS source,
       'android_phone_battery_level' AS topic_name,
       CASE WHEN isPlugged THEN 'plugged in' ELSE 'on battery' END AS category,
       'battery_percent' AS variable,
       FROM_UNIXTIME(CAST(time * 1000 AS BIGINT)) AS observation_time,
       CAST(NULL AS TIMESTAMP) AS observation_time_end,
       'INTEGER' AS type,
       CAST(ROUND(batteryLevel * 100) AS DOUBLE) AS value_numeric,
       LCASE(REPLACE(status, '_', ' ')) AS value_textual
FROM battery
WHERE status != 'UNKNOWN'
PARTITION BY projectId, userId, sourceId
EMIT CHANGES;
