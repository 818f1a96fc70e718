"""A sample study, and a small REDCap export server to serve it."""
