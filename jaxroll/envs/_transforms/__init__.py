"""Wrappers that change the actions, observations, episodes or parameters of an environment."""
