"""The Docker target's surroundings: the engine and its command."""
