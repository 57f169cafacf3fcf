"""A training folder on the disk. The commands read it too, so nothing here may import Ray or PyTorch."""
