"""Spaces and values as people pass them, made into what RLlib needs."""
