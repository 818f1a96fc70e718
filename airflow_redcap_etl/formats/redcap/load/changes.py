"""What has changed in a project since the last load, and the changes that must stop a run."""

from collections.abc import Iterator, Sequence
from urllib.parse import urlsplit

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.redcap.load.plan import FieldMemory, SourceMemory
from airflow_redcap_etl.formats.redcap.load.survey import Survey, digest
from airflow_redcap_etl.formats.redcap.project import status_field

NAMES_SHOWN = 20
SHRINK_FIX = (
    "Nothing was changed. If this is intended, run once with --allow-shrink or the trigger"
    " option allow_shrink, or turn on the setting allow_shrink."
)


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


def remember(survey: Survey, exported: Sequence[str]) -> SourceMemory:
    project, schema = survey.project, survey.schema
    return SourceMemory(
        number=schema.number,
        url=survey.client.url,
        project_id=project.id,
        title=project.title,
        fields={
            name: FieldMemory(f"{field.type} {field.validation}".strip(), tuple(field.choices))
            for name, field in project.fields.items()
        },
        exported=tuple(exported),
        hashes={  # causes before their effects
            "the data dictionary": digest(project),
            "the rules": digest(schema.number, schema.plans, schema.ignored_calc),
            "the filter": digest(survey.task.extract_filter_logic),
            "the token": digest(survey.client.url, survey.client.token_hash),
            "the token's export rights": digest(sorted(exported)),
        },
    )


def dictionary_changes(old: SourceMemory, new: SourceMemory) -> Iterator[str]:
    for name, field in new.fields.items():
        if (before := old.fields.get(name)) is None:
            yield f"added '{name}' ({field.type})"
        elif before.type != field.type:
            yield f"retyped '{name}' from {before.type} to {field.type}"
        else:
            if added := [code for code in field.codes if code not in before.codes]:
                yield f"new choices in '{name}': {listed(added)}"
            if removed := [code for code in before.codes if code not in field.codes]:
                yield f"removed choices from '{name}': {listed(removed)}"
    yield from (f"removed '{name}'" for name in old.fields if name not in new.fields)


def new_identifiers(survey: Survey, old: SourceMemory) -> list[str]:
    """Identifying fields that generated rules would start to load without anyone asking."""
    if survey.task.rules or survey.task.autogen.remove_identifier_fields:
        return []
    fields = survey.project.fields.values()
    return [field.name for field in fields if field.is_identifier and field.name not in old.fields]


def withheld_columns(survey: Survey, exported: Sequence[str]) -> list[str]:
    """Dictionary columns that the rules read and the token does not get."""
    project = survey.project
    fields = [*project.fields.values(), *map(status_field, project.forms)]
    absent = set(survey.schema.export_columns) - set(exported)
    return [column for field in fields for column in field.columns if column in absent]


def refuse_other_project(old: SourceMemory, new: SourceMemory) -> None:
    # Project ids are small numbers, so another server may well have the same one.
    moved = urlsplit(old.url).hostname != urlsplit(new.url).hostname and old.title != new.title
    if old.project_id != new.project_id or moved:
        raise EtlError(
            f"The token now opens another project: {new.project_id} ('{new.title}'), where the"
            f" tables hold project {old.project_id} ('{old.title}').",
            "Nothing was changed. Correct the token or, to replace the tables with the new"
            " project's, first run 'redcap-etl state reset'.",
        )


def refuse_lost_columns(withheld: Sequence[str], old: SourceMemory) -> None:
    before = set(old.exported)
    if lost := [column for column in withheld if column in before]:
        raise EtlError(
            f"The token's export rights no longer cover {len(lost)} loaded columns, which would"
            f" become blank: {listed(lost)}.",
            SHRINK_FIX,
        )


def refuse_mass_removal(gone: int, known: int) -> None:
    if gone * 2 > known:
        raise EtlError(
            f"This load would remove {gone} of {known} records. A changed filter or data access"
            " group looks just like deletion.",
            SHRINK_FIX,
        )


def refuse_emptied(tables: Sequence[str]) -> None:
    if tables:
        names = listed([f"'{name}'" for name in tables])
        raise EtlError(f"This load would empty {names}, which now has rows.", SHRINK_FIX)
