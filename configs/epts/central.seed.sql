-- An invented central database. It knows two of the clinic's patients, under other ids.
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

INSERT INTO visit_type VALUES (1, 'Intake'), (2, 'Follow-up');
INSERT INTO patient VALUES
    (1, 'p-d4', 's-017', NULL, '2025-06-30'),
    (2, 'p-e5', 's-018', NULL, NULL),
    (3, 'p-b2', 's-019', NULL, '2025-11-20');
INSERT INTO visit VALUES (1, 'v-90', 2, 1, '2025-05-02');
