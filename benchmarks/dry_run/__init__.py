"""The engine on a pretended GPU: `python -m benchmarks.dry_run`."""
