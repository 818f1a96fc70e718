"""An invented blood-pressure study. Every value is drawn at random from a seed."""

from datetime import date, datetime, time, timedelta
from random import Random

from airflow_redcap_etl.demo.project import Project, Value, field

TOKEN = "DE30" * 8  # guards nothing: the data is invented, and served to this machine only
SITES = ("north_clinic", "south_clinic", "mobile_unit")
VISITS = {"baseline_arm_1": 0, "month_3_arm_1": 91, "month_6_arm_1": 182}  # days after consent
FOLLOW_UP = "follow_up_arm_1"
REPORTS = (
    "Dizzy on standing; settled with rest.",
    'Describes a "tight band" headache.\nNo visual symptoms.',
    "Swollen ankles, worse in the evening.",
    "Dry cough at night. Temperature 37.2 °C.",
)
FIELDS = [
    field("record_id", form="enrollment"),
    field("consent_date", form="enrollment", validation="date_ymd"),
    field("age", form="enrollment", validation="integer", limits=(18, 110)),
    field("treatment", "radio", form="enrollment", choices="1, Usual care | 2, Home monitoring"),
    field("history", "checkbox", form="enrollment", choices="1, Diabetes | 2, Stroke | 3, Asthma"),
    field("visit_date", form="vitals", validation="date_ymd"),
    field("systolic", form="vitals", validation="integer", limits=(60, 260)),
    field("diastolic", form="vitals", validation="integer", limits=(30, 160)),
    field("weight_kg", form="vitals", validation="number_1dp"),
    field("mood", "radio", form="wellbeing", choices="1, Poor | 2, Fair | 3, Good"),
    field("sleeps_well", "yesno", form="wellbeing"),
    field("onset", form="adverse_event", validation="date_ymd"),
    field(
        "severity", "dropdown", form="adverse_event", choices="1, Mild | 2, Moderate | 3, Severe"
    ),
    field("report", "notes", form="adverse_event"),
]


def study(participants: int = 120, seed: int = 1) -> Project:
    project = Project(
        fields=[dict(row) for row in FIELDS],
        title="Home blood-pressure monitoring (invented data)",
        token=TOKEN,
        events={
            "baseline_arm_1": ["enrollment", "vitals", "wellbeing"],
            "month_3_arm_1": ["vitals"],
            "month_6_arm_1": ["vitals", "wellbeing"],
            FOLLOW_UP: ["adverse_event"],
        },
        repeating_forms=((FOLLOW_UP, "adverse_event"),),
        surveys=("wellbeing",),
        missing_codes="UNK, Unknown",
    )
    random = Random(seed)
    for _ in range(participants):
        enrol(project, random)
    return project


def amend(project: Project) -> None:
    """Correct two records now, as a site would after a monitor's visit."""
    project.save("1001", {"systolic": 141}, event="baseline_arm_1")
    project.save("1002", {"age": 58, "history": ["1", "2"]}, event="baseline_arm_1")


def enrol(project: Project, random: Random, saved_now: bool = False) -> None:
    """Add a person. Unless ``saved_now``, each form counts as saved on the day of its visit."""
    record_id = str(1001 + len(project.records))
    consent = date(2024, 1, 8) + timedelta(days=random.randrange(150))
    treatment = random.choice((1, 2))

    def save(event: str, day: date, values: dict[str, Value], instance: int = 1) -> None:
        at = None if saved_now else datetime.combine(day, time(12))
        project.save(record_id, values, event=event, instance=instance, group=site, at=at)

    site = random.choice(SITES)
    enrollment: dict[str, Value] = {
        "consent_date": str(consent),
        "age": random.randint(35, 85),
        "treatment": treatment,
        "history": [code for code in "123" if random.random() < 0.25],
    }
    save("baseline_arm_1", consent, enrollment)

    systolic, weight = random.gauss(152, 9), random.gauss(82, 12)
    for event, days in VISITS.items():
        day = consent + timedelta(days=days)
        save(event, day, _vitals(day, systolic, weight, random))
        if "wellbeing" in project.events[event]:
            save(event, day, _wellbeing(day, random))
        systolic -= random.gauss(3.5 * treatment, 2)
        if random.random() < 0.08:  # lost to follow-up
            break

    for instance in range(1, random.choice((0, 0, 0, 1, 1, 3)) + 1):
        day = consent + timedelta(days=instance * 40 + random.randrange(30))
        severity, report = random.choice("111223"), random.choice(REPORTS)
        save(FOLLOW_UP, day, {"onset": str(day), "severity": severity, "report": report}, instance)


def _vitals(day: date, systolic: float, weight: float, random: Random) -> dict[str, Value]:
    return {
        "visit_date": str(day),
        "systolic": round(systolic),
        "diastolic": round(random.gauss(systolic * 0.6, 4)),
        "weight_kg": "UNK" if random.random() < 0.02 else f"{random.gauss(weight, 1):.1f}",
    }


def _wellbeing(day: date, random: Random) -> dict[str, Value]:
    return {
        "wellbeing_timestamp": f"{day} 11:{random.randrange(60):02}:00",
        "mood": random.choice("12233"),
        "sleeps_well": random.choice("011"),
    }
