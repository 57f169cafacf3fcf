"""What answers an env's steps. Read ``interface`` first. Nothing here knows of Ray."""
