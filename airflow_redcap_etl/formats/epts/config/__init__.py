"""Reads epts-etl's process files, in all their spellings."""
