"""A driver on another machine: the server is an env, and the client is a sampler."""
