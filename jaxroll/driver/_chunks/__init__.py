"""Running several updates in a row, compiled or from Python."""
