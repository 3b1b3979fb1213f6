"""From people's own files to requests, for `batch` and `eval`."""
