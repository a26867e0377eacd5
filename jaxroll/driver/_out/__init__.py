"""What a run keeps in its `out` folder."""
