"""Reports what differs from the last load, and stops a run where that is not allowed."""

from collections import defaultdict
from collections.abc import Sequence

from airflow_redcap_etl.core.errors import EtlError, counted, listed
from airflow_redcap_etl.formats.redcap.load import changes, retired
from airflow_redcap_etl.formats.redcap.load.connections import Context
from airflow_redcap_etl.formats.redcap.load.snapshot import ProjectSnapshot
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema
from airflow_redcap_etl.formats.redcap.logic.branching import Branching


class Review:
    """Reviews one load. Its methods return the schema changes, for the run's record."""

    def __init__(self, context: Context, last: StoredSchema | None) -> None:
        self.context, self.settings = context, context.job.settings
        self.last_design, self.last = last, None if last and last.was_reset else last

    def project(self, snapshot: ProjectSnapshot, stored: StoredSchema) -> list[str]:
        """Review one task's project and its token's rights."""
        task, new = snapshot.task, stored.sources[snapshot.task.name]
        if withheld := changes.withheld_columns(snapshot, new.exported):
            self.context.log(
                f"The token may not export {counted(len(withheld), 'column')}, which will be"
                f" loaded as blank: {listed(withheld)}.",
                "warning",
                task.name,
            )
        if task.is_tidy:
            self._list_unevaluated_logic(snapshot, new.exported)
        if self.last_design and not self.context.options.accept_schema_change:
            changes.refuse_lost_identifier_flags(snapshot, self.last_design, new)
        if not self.last or not (old := self.last.sources.get(task.name)):
            return []
        changes.refuse_other_project(old, new)
        if not changes.may_shrink(self.context):
            changes.refuse_lost_columns(withheld, old)
        found = list(changes.dictionary_changes(old, new, task.rules is not None))
        for text in found:
            self.context.log(f"Data dictionary change: {text}", task=task.name)
        for name in changes.new_identifiers(snapshot, old):
            self.context.log(
                f"The new field '{name}' is flagged as an identifier, and it is loaded."
                " Set autogen_remove_identifier_fields to leave such fields out.",
                "warning",
                task.name,
            )
        self._stop_if_asked(found)
        return [f"[{task.name}] {text}" if task.name else text for text in found]

    def _list_unevaluated_logic(self, snapshot: ProjectSnapshot, exported: Sequence[str]) -> None:
        loaded, by_reason = set(snapshot.schema.export_columns), defaultdict(list)
        for name, reason in Branching.of(snapshot.project, exported).unevaluated().items():
            if not loaded.isdisjoint(snapshot.project.fields[name].columns):
                by_reason[reason].append(f"'{name}'")
        for reason, names in by_reason.items():
            text = f"The branching logic of {', '.join(names)} hides nothing here. {reason}"
            self.context.log(text, "warning", snapshot.task.name)

    def retired_tables(self, stored: StoredSchema) -> list[str]:
        """Report the tables that this load retires, and those that deletions no longer reach."""
        for name in retired.unfollowed(stored):
            self.context.log(
                f"No task is known to read the project of the retired table '{name}', so deleted"
                " records cannot be removed from it. Drop or rename it.",
                "warning",
            )
        if not (last := self.last_design):
            return []
        found = [f"retired table '{name}'" for name in stored.retired or () if name in last.columns]
        for text in found:
            self.context.log(
                f"Schema change: {text}, which keeps its rows but is no longer loaded."
            )
        if self.last and any(
            old.hashes[changes.DICTIONARY] != stored.sources[name].hashes[changes.DICTIONARY]
            for name, old in last.sources.items()
            if name in stored.sources
        ):  # otherwise the user's own edit of the config retired them
            self._stop_if_asked(found)
        return found

    def _stop_if_asked(self, found: list[str]) -> None:
        is_allowed = self.context.options.accept_schema_change
        if found and self.settings.on_schema_change == "stop" and not is_allowed:
            raise EtlError(
                f"The data dictionary has changed ({listed(found)}), and on_schema_change"
                " is 'stop'.",
                "Nothing was changed. To load it, run once with"
                f" {self.context.run.option_name('accept_schema_change')}.",
            )
