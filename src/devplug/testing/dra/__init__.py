"""The DRA target's surroundings: API server, scheduler, kubelet and container runtime."""
