"""How a buffer chooses the steps that samples start at."""
