"""One package per config format, each compiling its files to a ``Process``."""
