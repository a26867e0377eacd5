"""How a buffer lays its steps out in memory."""
