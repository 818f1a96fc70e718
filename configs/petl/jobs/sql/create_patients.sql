create table patients (
    patient_id int,
    birthdate  date,
    sex        char(1)
);
