"""Each module here is a scenario: a one-line docstring, and ``run(bench)`` yielding results."""
