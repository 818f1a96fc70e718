SET 'auto.offset.reset' = 'earliest';

-- What is inserted into this stream goes to the table "observation".
CREATE STREAM observations (
    project VARCHAR KEY, subject VARCHAR KEY, source VARCHAR KEY,
    topic_name VARCHAR, category VARCHAR, variable VARCHAR,
    observation_time TIMESTAMP, observation_time_end TIMESTAMP,
    type VARCHAR, value_numeric DOUBLE, value_textual VARCHAR
) WITH (kafka_topic = 'ksql_observations', partitions = 1, format = 'avro');
