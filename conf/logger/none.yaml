# No Lightning logger. The run directory's own logs are still written.
