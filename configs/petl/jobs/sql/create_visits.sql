create table visits (
    visit_id   int,
    patient_id int,
    started    datetime,
    weight_kg  decimal(5, 1),
    is_urgent  bit
);
