"""What has changed in a project since the last load, and the changes that must stop a run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from airflow_redcap_etl.core.errors import EtlError, counted, listed
from airflow_redcap_etl.core.option_names import as_either
from airflow_redcap_etl.formats.redcap.client import RedcapClient
from airflow_redcap_etl.formats.redcap.load.connections import Context
from airflow_redcap_etl.formats.redcap.load.snapshot import ProjectSnapshot, digest
from airflow_redcap_etl.formats.redcap.load.stored import (
    FieldMeaning,
    StoredField,
    StoredSchema,
    StoredSource,
    is_same_project,
)
from airflow_redcap_etl.formats.redcap.project import Field, plain_text, status_field
from airflow_redcap_etl.formats.redcap.schema.model import TEXT_TYPES

TOKEN = "the token"
DICTIONARY = "the data dictionary"
SHRINK_FIX = (
    f"Nothing was changed. If this is intended, run once with {as_either('allow_shrink')},"
    " or turn on the setting allow_shrink."
)


def may_shrink(context: Context) -> bool:
    return context.options.allow_shrink or context.job.settings.allow_shrink


def token_digest(client: RedcapClient) -> str:
    return digest(client.url, client.token_hash)


def stored_source(snapshot: ProjectSnapshot, exported: Sequence[str]) -> StoredSource:
    project, schema, types = snapshot.project, snapshot.schema, _column_types(snapshot)
    repeating = [f"event '{event}'" for event in project.repeating_events]
    repeating += (
        f"form '{form}'" + (f" in event '{event}'" if project.is_longitudinal else "")
        for event, form in project.repeating_instruments
    )
    return StoredSource(
        number=schema.number,
        url=snapshot.client.url,
        project_id=project.id,
        title=project.title,
        fields={name: _stored_field(field, types) for name, field in project.fields.items()},
        exported=tuple(exported),
        hashes={  # causes before their effects
            DICTIONARY: digest(project),
            "the rules": digest(schema.number, schema.plans, schema.ignored_calc),
            "the filter": digest(snapshot.task.extract_filter_logic),
            TOKEN: token_digest(snapshot.client),
            "the token's export rights": digest(sorted(exported)),
            **({"the place for files": digest(to)} if (to := snapshot.task.files_to) else {}),
        },
        id_column=schema.plans[0].columns[0].column.name if schema.plans else None,
        missing_codes=project.missing_codes,
        repeating=tuple(repeating),
    )


def _column_types(snapshot: ProjectSnapshot) -> dict[str, set[str]]:
    """Map each loaded column of the export to its types in the tables, whatever their sizes."""
    types: dict[str, set[str]] = defaultdict(set)
    for plan in snapshot.schema.plans:
        for part in (part for part in plan.columns if not part.is_label):
            for source in part.sources:
                kind = part.column.type
                types[source.name].add("text" if kind in TEXT_TYPES else kind)
    return types


def _stored_field(field: Field, types: dict[str, set[str]]) -> StoredField:
    meaning = FieldMeaning(
        form=field.form,
        label=field.label,
        choice_labels=tuple(map(plain_text, field.choices.values())),
        formula="".join(field.formula.split()),
        is_identifier=field.is_identifier,
        column_types=tuple(
            sorted({kind for name in field.columns for kind in types.get(name, ())})
        ),
    )
    return StoredField(f"{field.type} {field.validation}".strip(), tuple(field.choices), meaning)


def dictionary_changes(old: StoredSource, new: StoredSource, has_rules: bool) -> Iterator[str]:
    """Describe each change. ``has_rules`` says that the user, not the project, chooses types."""
    renamed = _renamed_forms(old, new)
    yield from (f"renamed form '{before}' to '{now}'" for before, now in renamed.items())
    for name, field in new.fields.items():
        if (before := old.fields.get(name)) is None:
            yield f"added '{name}' ({field.type})"
            continue
        if before.type != field.type:
            yield f"retyped '{name}' from {before.type} to {field.type}"
        else:
            if added := [code for code in field.codes if code not in before.codes]:
                yield f"new choices in '{name}': {listed(added)}"
            if removed := [code for code in before.codes if code not in field.codes]:
                yield f"removed choices from '{name}': {listed(removed)}"
        yield from _changes_of_meaning(name, before, field, renamed, has_rules)
    yield from (f"removed '{name}'" for name in old.fields if name not in new.fields)
    if old.missing_codes not in (None, new.missing_codes):
        yield "changed the missing data codes"
    if old.repeating is not None and new.repeating is not None:
        kept = [_with_new_name(text, renamed) for text in old.repeating]
        yield from (f"{text} now repeats" for text in new.repeating if text not in kept)
        yield from (f"{text} no longer repeats" for text in kept if text not in new.repeating)


def _renamed_forms(old: StoredSource, new: StoredSource) -> dict[str, str]:
    """Return the new names of forms that have gone, and whose fields are now on a new form."""
    before, now = (
        {name: field.meaning.form for name, field in each.fields.items() if field.meaning}
        for each in (old, new)
    )
    gone, added = set(before.values()) - set(now.values()), set(now.values()) - set(before.values())
    return {
        form: now[name] for name, form in before.items() if form in gone and now.get(name) in added
    }


def _with_new_name(text: str, renamed: dict[str, str]) -> str:
    for before, now in renamed.items():
        text = text.replace(f"form '{before}'", f"form '{now}'")
    return text


def _changes_of_meaning(
    name: str, old: StoredField, new: StoredField, renamed: dict[str, str], has_rules: bool
) -> Iterator[str]:
    if not (before := old.meaning) or not (now := new.meaning):
        return
    labels = dict(zip(old.codes, before.choice_labels, strict=True))
    pairs = zip(new.codes, now.choice_labels, strict=True)
    if relabelled := [code for code, label in pairs if labels.get(code, label) != label]:
        yield f"relabelled choices in '{name}': {listed(relabelled)}"
    if before.label != now.label:
        yield f"changed the label of '{name}'"
    if renamed.get(before.form, before.form) != now.form:
        yield f"moved '{name}' from form '{before.form}' to '{now.form}'"
    if before.is_identifier != now.is_identifier:
        yield f"'{name}' is {'now' if now.is_identifier else 'no longer'} flagged as an identifier"
    if old.type != new.type:  # which explains the rest
        return
    if before.formula != now.formula:
        yield f"changed the formula of '{name}'"
    was, becomes = (" and ".join(each.column_types) for each in (before, now))
    if was and becomes and was != becomes and (not has_rules or old.codes != new.codes):
        yield f"retyped the column of '{name}' from {was} to {becomes}"


def refuse_lost_identifier_flags(
    snapshot: ProjectSnapshot, last: StoredSchema, new: StoredSource
) -> None:
    """Stop where only its flag kept a field out: of generated rules, or of the token's exports."""
    task, loaded = snapshot.task, set(snapshot.schema.export_columns) & set(new.exported)
    removes_them = task.rules is None and task.autogen.remove_identifier_fields
    exposed = []
    for old in (old for old in last.sources.values() if is_same_project(old, new)):
        # Another task's token and rules say nothing of this one, unless this one was renamed.
        if last.sources.get(task.name, old) is not old:
            continue
        exported = set(old.exported)
        for name, field in snapshot.project.fields.items():
            before = old.fields.get(name)
            if not before or field.is_identifier or loaded.isdisjoint(field.columns):
                continue
            if before.meaning:
                was_removed = removes_them and not before.meaning.column_types
                was_withheld = exported.isdisjoint(field.columns)
                has_lost_flag = before.meaning.is_identifier and (was_removed or was_withheld)
            else:
                is_edited = old.hashes[DICTIONARY] != new.hashes[DICTIONARY]
                is_alike = (before.type, before.codes) == (new.fields[name].type, (*field.choices,))
                has_lost_flag = (
                    removes_them and is_edited and is_alike and _was_left_out(field, snapshot, last)
                )
            exposed += [f"'{name}'"] if has_lost_flag else []
    if exposed:
        raise EtlError(
            "These fields were left out as identifiers, but have lost that flag in REDCap and would"
            f" now be loaded: {listed(list(dict.fromkeys(exposed)))}.",
            "Nothing was changed. Flag them again or, to load them, run once with"
            f" {as_either('accept_schema_change')}.",
        )


def _was_left_out(field: Field, snapshot: ProjectSnapshot, last: StoredSchema) -> bool:
    """Say whether the field's table lacked it, which is all that older state can tell."""
    return any(
        part.column.name not in last.columns[plan.name]
        for plan in snapshot.schema.plans
        if plan.name in last.columns
        for part in plan.columns
        if not part.is_label and any(source.name in field.columns for source in part.sources)
    )


def new_identifiers(snapshot: ProjectSnapshot, old: StoredSource) -> list[str]:
    """Return the identifying fields that generated rules would start to load unasked."""
    if snapshot.task.rules or snapshot.task.autogen.remove_identifier_fields:
        return []
    fields = snapshot.project.fields.values()
    return [field.name for field in fields if field.is_identifier and field.name not in old.fields]


def withheld_columns(snapshot: ProjectSnapshot, exported: Sequence[str]) -> list[str]:
    """Return the dictionary columns that the rules read and the token does not get."""
    project = snapshot.project
    fields = [*project.fields.values(), *map(status_field, project.forms)]
    absent = set(snapshot.schema.export_columns) - set(exported)
    return [column for field in fields for column in field.columns if column in absent]


def refuse_other_project(old: StoredSource, new: StoredSource) -> None:
    if not is_same_project(old, new):
        raise EtlError(
            f"The address and token now open another project: {new.project_id} ('{new.title}'),"
            f" where the tables hold project {old.project_id} ('{old.title}').",
            "Nothing was changed. Correct them or, to replace the tables with the new"
            " project's, first run 'redcap-etl state reset'.",
        )


def refuse_lost_columns(withheld: Sequence[str], old: StoredSource) -> None:
    before = set(old.exported)
    if lost := [column for column in withheld if column in before]:
        raise EtlError(
            f"The token's export rights no longer cover {counted(len(lost), 'loaded column')},"
            f" which would become blank: {listed(lost)}.",
            SHRINK_FIX,
        )


def refuse_mass_removal(gone: int, known: int) -> None:
    if gone * 2 > known:
        raise EtlError(
            f"This load would remove {gone} of {counted(known, 'record')}. A changed filter or data"
            " access group looks just like deletion.",
            SHRINK_FIX,
        )


def refuse_emptied(tables: Sequence[str]) -> None:
    if tables:
        names = listed([f"'{name}'" for name in tables])
        verb = "has" if len(tables) == 1 else "have"
        raise EtlError(f"This load would empty {names}, which now {verb} rows.", SHRINK_FIX)
