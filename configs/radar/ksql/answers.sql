CREATE STREAM responses (
    projectId VARCHAR KEY, userId VARCHAR KEY, sourceId VARCHAR KEY,
    time DOUBLE,
    name VARCHAR,
    -- An answer's value is an Avro union; the struct has a field for each branch.
    answers ARRAY<STRUCT<questionId VARCHAR, value STRUCT<int INT, string VARCHAR, double DOUBLE>>>
) WITH (kafka_topic = 'questionnaire_response', format = 'avro');

-- A row per answer: several EXPLODEs go through their arrays in step.
CREATE STREAM answers AS
SELECT projectId, userId, sourceId, time, name,
       EXPLODE(TRANSFORM(answers, one => one->questionId)) AS question,
       EXPLODE(TRANSFORM(answers, one => one->value->int)) AS whole,
       EXPLODE(TRANSFORM(answers, one => one->value->string)) AS words,
       EXPLODE(TRANSFORM(answers, one =>
           COALESCE(one->value->double, CAST(one->value->string AS DOUBLE)))) AS fraction
FROM responses
EMIT CHANGES;

INSERT INTO observations WITH (QUERY_ID = 'answers_to_observations')
SELECT a.userId AS subject, a.sourceId AS source, a.projectId AS project,
       'questionnaire_response' AS topic_name,
       name AS category,
       question AS variable,
       FROM_UNIXTIME(CAST(time * 1000 AS BIGINT)) AS observation_time,
       CAST(NULL AS TIMESTAMP) AS observation_time_end,
       CASE WHEN whole IS NOT NULL THEN 'INTEGER'
            WHEN fraction IS NOT NULL THEN 'DOUBLE'
            ELSE 'STRING' END AS type,
       COALESCE(CAST(whole AS DOUBLE), fraction) AS value_numeric,
       CASE WHEN fraction IS NULL THEN words END AS value_textual
FROM answers a
PARTITION BY a.projectId, a.userId, a.sourceId
EMIT CHANGES;
