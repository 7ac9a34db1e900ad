"""`orchestrator.toml`: its keys, how it is read, and job versions."""
