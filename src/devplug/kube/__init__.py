"""The Kubernetes API server, for the drivers and targets that need it."""
