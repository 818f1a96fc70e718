"""Rights per DAG, which Airflow's default auth manager cannot express."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class NarrowAuthManager(SimpleAuthManager):
    """A DAG's id says what the guest may not read of it: ``*_no_dag``, ``*_no_xcom``..."""

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        part = access_entity.value.lower() if access_entity else "dag"
        if user.username == "guest" and details and str(details.id).endswith(f"_no_{part}"):
            return False
        return super().is_authorized_dag(
            method=method, user=user, access_entity=access_entity, details=details
        )
