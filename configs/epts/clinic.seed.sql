-- An invented clinic. Its visit type 3 is unknown at the centre, so that visit is rejected.
CREATE TABLE visit_type (id INTEGER PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE patient (
    id INTEGER PRIMARY KEY,
    uuid TEXT NOT NULL UNIQUE,
    code TEXT NOT NULL,
    mother_id INTEGER REFERENCES patient (id),
    date_changed DATE
);
CREATE TABLE visit (
    id INTEGER PRIMARY KEY,
    uuid TEXT NOT NULL UNIQUE,
    patient_id INTEGER NOT NULL REFERENCES patient (id),
    visit_type_id INTEGER NOT NULL REFERENCES visit_type (id),
    visit_date DATE NOT NULL
);

INSERT INTO visit_type VALUES (1, 'Intake'), (2, 'Follow-up'), (3, 'Outreach');
INSERT INTO patient VALUES
    (1, 'p-a1', 'n-001', 3, NULL),
    (2, 'p-b2', 'n-002', NULL, '2026-03-01'),
    (3, 'p-c3', 'n-003', NULL, NULL),
    (4, 'p-d4', 'n-004', NULL, '2025-01-10');
INSERT INTO visit VALUES
    (1, 'v-01', 1, 1, '2026-01-05'),
    (2, 'v-02', 1, 2, '2026-02-05'),
    (3, 'v-03', 2, 2, '2026-03-01'),
    (4, 'v-04', 3, 1, '2026-01-05'),
    (5, 'v-05', 3, 3, '2026-04-11'),
    (6, 'v-06', 4, 2, '2025-01-10');
