"""A driver on another machine: the server is an env, and the client's link is a sampler."""
