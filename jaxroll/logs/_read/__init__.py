"""Finding logs, and reading them into tables."""
