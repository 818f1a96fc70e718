select person_id, birthdate, sex from person;
