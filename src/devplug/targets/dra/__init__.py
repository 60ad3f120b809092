"""Dynamic Resource Allocation: the scheduler picks devices, and the kubelet has them prepared."""
