"""RADAR-base observations: a folder of ksql files, run over Kafka topics or their exports."""
