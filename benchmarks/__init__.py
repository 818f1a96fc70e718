"""Times this project beside the tools it replaces. Run ``python -m benchmarks --help``."""
