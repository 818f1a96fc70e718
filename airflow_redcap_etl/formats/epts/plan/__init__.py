"""Plans a config against its databases: what to read, how to map it, and what refers to what."""
