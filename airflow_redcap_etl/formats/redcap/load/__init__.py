"""What the steps do when they run. Unlike the rest of the format, it imports the data libraries."""
