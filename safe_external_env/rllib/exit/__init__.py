"""Gets the hooks of remote runners to run when their script, or their Ray, ends."""
