"""Episodes from start to close: slots, leases, steps and statistics. Nothing here imports Ray."""
