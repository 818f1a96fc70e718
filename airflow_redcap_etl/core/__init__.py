"""What every layer shares: processes, steps, runs, tables and errors. No I/O."""
