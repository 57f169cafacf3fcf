"""The sampler for RLlib's old API stack."""
