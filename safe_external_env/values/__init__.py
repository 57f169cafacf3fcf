"""Spaces and values as people pass them: checked, copied into the types that RLlib needs, and described as data."""
