"""What ``train`` adds to RLlib's ``Algorithm``."""
