"""What the steps do. Imported only when one runs."""
