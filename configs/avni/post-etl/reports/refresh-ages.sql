UPDATE high_readings
SET age = (SELECT p.age FROM bp_participant p WHERE p.record_id = high_readings.record_id);
