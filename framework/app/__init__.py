"""The command line: Hydra entry, run directory, commands and report."""
