"""The ground layer: machinery shared by all states, with no reinforcement learning in it."""
