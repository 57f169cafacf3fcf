"""What answers steps with no help from Ray: the Gymnasium face, and ``play``."""
