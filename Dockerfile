# Airflow with this provider. docker-compose.yaml builds it.
ARG AIRFLOW_VERSION=3.4.1
FROM apache/airflow:${AIRFLOW_VERSION}

COPY --chown=airflow:root pyproject.toml README.md LICENSE /tmp/provider/
COPY --chown=airflow:root airflow_redcap_etl /tmp/provider/airflow_redcap_etl
COPY --chown=airflow:root configs /tmp/provider/configs
# Naming Airflow's own version keeps pip from replacing it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "/tmp/provider[all]" \
    && rm -r /tmp/provider
