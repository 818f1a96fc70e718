-- An invented clinic: 40 patients with three visits each, a few of them voided.
CREATE TABLE person (person_id INTEGER PRIMARY KEY, birthdate DATE, sex TEXT);
CREATE TABLE encounter (
    encounter_id INTEGER PRIMARY KEY, person_id INTEGER, started DATETIME,
    weight_kg REAL, is_urgent INTEGER, voided INTEGER
);

WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 40)
INSERT INTO person
SELECT n, date('1975-08-15', (n * 211) || ' days'), substr('FM', n % 2 + 1, 1) FROM numbers;

INSERT INTO encounter (person_id, started, weight_kg, is_urgent, voided)
SELECT person_id, datetime('2026-01-05 08:00', (person_id * 7 + column1 * 900) || ' hours'),
       50 + person_id % 30 + column1 / 2.0, person_id % 9 = 0, person_id % 20 = 0 AND column1 = 2
FROM person, (VALUES (0), (1), (2));
