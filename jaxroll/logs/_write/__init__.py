"""Writing progress tables and monitor logs."""
