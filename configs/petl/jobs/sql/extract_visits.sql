select encounter_id, person_id, started, weight_kg, is_urgent
from encounter
where voided = 0;
