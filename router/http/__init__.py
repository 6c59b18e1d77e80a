"""The client's side: connections, keys, limits and routes."""
