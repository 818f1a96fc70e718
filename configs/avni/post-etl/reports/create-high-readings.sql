CREATE TABLE high_readings (
    record_id VARCHAR(100),
    event VARCHAR(100),
    visit_date DATE,
    systolic_mmhg INT,
    age INT,
    first_seen TIMESTAMP NULL
);
