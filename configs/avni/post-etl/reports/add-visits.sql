-- REDCap's rows carry no time of change, so the cutoff dates each finding instead of selecting it.
-- Where rows do: WHERE changed > :previousCutoffDateTime AND changed <= :newCutoffDateTime
INSERT INTO high_readings (record_id, event, visit_date, systolic_mmhg, first_seen)
SELECT v.record_id, v.redcap_event_name, v.visit_date, v.systolic_mmhg, :newCutoffDateTime
FROM bp_visit v
WHERE v.systolic_mmhg >= :param1
  AND NOT EXISTS (
      SELECT 1 FROM high_readings h WHERE h.record_id = v.record_id AND h.event = v.redcap_event_name
  );
