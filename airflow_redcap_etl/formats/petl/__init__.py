"""PETL job trees."""
