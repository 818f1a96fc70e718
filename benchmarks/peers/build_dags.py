"""Builds a folder's DAGs, and prints the wall and CPU seconds, megabytes and number of tasks."""

import json
import resource
import sys
import time

from airflow.sdk import DAG

tool, folder = sys.argv[1:]
namespace = {"__file__": __file__}
if tool == "dagfactory":
    from dagfactory import load_yaml_dags

    def build():
        load_yaml_dags(namespace, dags_folder=folder)
else:
    from airflow_redcap_etl import load_dags

    def build():
        load_dags(folder, namespace)


DAG("warm")  # the first one makes Airflow import more of itself
wall, cpu = time.perf_counter(), time.process_time()
build()
cost = [time.perf_counter() - wall, time.process_time() - cpu]
tasks = sum(len(dag.tasks) for dag in namespace.values() if isinstance(dag, DAG))
print(json.dumps([*cost, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, tasks]))
