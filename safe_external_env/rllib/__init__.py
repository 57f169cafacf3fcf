"""Everything that knows a version of Ray: its base classes, and the three samplers."""
