CREATE STREAM app_events (
    projectId VARCHAR KEY, userId VARCHAR KEY, sourceId VARCHAR KEY,
    time DOUBLE, eventType VARCHAR, questionnaireName VARCHAR, metadata MAP<VARCHAR, VARCHAR>
) WITH (kafka_topic = 'questionnaire_app_event', format = 'avro');

INSERT INTO observations WITH (QUERY_ID = 'app_events_to_observations')
SELECT projectId project, userId subject, sourceId source,
       'questionnaire_app_event' topic_name, questionnaireName category, eventType variable,
       FROM_UNIXTIME(CAST(time * 1000 AS BIGINT)) observation_time,
       CAST(NULL AS TIMESTAMP) observation_time_end,
       'STRING_JSON' type,
       CAST(NULL AS DOUBLE) value_numeric,
       TO_JSON_STRING(metadata) value_textual
FROM app_events
PARTITION BY projectId, userId, sourceId
EMIT CHANGES;
