"""An env's ties to its process: the driver thread, the claim on a device, and the ways out."""
