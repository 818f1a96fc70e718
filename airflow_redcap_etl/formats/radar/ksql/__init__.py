"""Reads ksql files into the queries that lead from topics to observations."""
