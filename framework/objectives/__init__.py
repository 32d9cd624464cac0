"""One file per loss, with its metrics."""
