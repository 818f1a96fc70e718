"""A run's load into one database: the writer that its plan calls for, and what it has staged."""

from airflow_redcap_etl.databases.schema import TableSchema
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.engine.writers import MergeWriter, ReplaceWriter
from airflow_redcap_etl.formats.redcap.load.connections import Context, LoadDatabase
from airflow_redcap_etl.formats.redcap.load.plan import BatchCounts, Plan
from airflow_redcap_etl.formats.redcap.load.records import RunRecords


class StagedLoad:
    def __init__(self, context: Context, database: LoadDatabase, plan: Plan) -> None:
        self.context, self.database, self.plan = context, database, plan
        self.destination, self.db = database.destination, database.db
        self.writer = self._writer()
        self.staging = self.writer.staging
        self.records = RunRecords(self.db, context.job.id, self.staging.name("own: records"))
        self.rejects = self.staging.name("own: rejects")

    def _writer(self) -> ReplaceWriter | MergeWriter:
        plan = self.plan
        target = plan.earlier.target(plan.layout, plan.system_tables, self.database.post_sql)
        # Users may refer to root rows, so those are updated. Child rows are replaced.
        roots = [
            table.name for table in plan.layout.tables if not (table.parent or table.natural_key)
        ]
        roots += plan.referenced
        if not plan.replaces_all:
            return MergeWriter(self.destination, target, scope=self._scope, keyed=roots)
        return ReplaceWriter(
            self.destination,
            target,
            in_place=plan.in_place,
            keyed=roots,
            replaces_views=plan.earlier.layout_hash != plan.stored.layout_hash,
        )

    def _scope(self, table: TableSchema) -> str:
        schemas = (source.schema for source in self.plan.sources.values())
        feeding = (s for s in schemas if any(plan.name == table.local_name for plan in s.plans))
        return " OR ".join(f"({self.records.condition(table.local_name, s)})" for s in feeding)

    def create(self, transaction: Transaction) -> None:
        connection, plan = transaction.connection, self.plan
        self.staging.drop(connection, oldest=self.staging.number)  # of an interrupted attempt
        self.writer.create(transaction)
        transaction.rejects.create_staging(self.rejects)
        self.records.create(connection)
        for name, chosen in plan.selections.items():
            self.records.add(connection, plan.sources[name].schema.number, chosen)
        if plan.in_place and isinstance(self.writer, ReplaceWriter):
            self.writer.refuse_harm(transaction)

    def batch_counts(self, snapshot: Snapshot) -> dict[str, list[BatchCounts]]:
        """Return what each task's finished batches have staged."""
        return {
            name: list(snapshot.checkpoints.all(source.checkpoint, BatchCounts).values())
            for name, source in self.plan.sources.items()
        }
