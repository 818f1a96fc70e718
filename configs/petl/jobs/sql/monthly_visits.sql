drop table if exists monthly_visits;

create table monthly_visits as
select site, substr(started, 1, 7) as month, count(*) as visits
from visits
group by site, month;
