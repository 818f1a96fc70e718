-- A few invented rows in the shape of the demo study's blood pressure tables.
CREATE TABLE bp_participant (record_id TEXT, age INT, treatment INT);
CREATE TABLE bp_visit (
    record_id TEXT, redcap_event_name TEXT, visit_date DATE, systolic_mmhg INT, diastolic_mmhg INT
);
INSERT INTO bp_participant VALUES ('1', 67, 1), ('2', 74, 2), ('3', 81, 1);
INSERT INTO bp_visit VALUES
    ('1', 'baseline_arm_1', '2026-01-12', 152, 94),
    ('1', 'month_3_arm_1', '2026-04-14', 134, 82),
    ('2', 'baseline_arm_1', '2026-01-20', 128, 78),
    ('3', 'baseline_arm_1', '2026-02-03', 171, 99),
    ('3', 'month_3_arm_1', '2026-05-05', 163, 91);
