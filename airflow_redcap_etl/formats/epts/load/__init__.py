"""The work of the steps. Imported only when one runs."""
