"""What ``train`` adds to RLlib's ``Algorithm``. The commands use ``folder``, which imports neither Ray nor PyTorch."""
