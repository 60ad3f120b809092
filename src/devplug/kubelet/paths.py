"""Names that the kubelet fixes."""

CHECKPOINT = "kubelet_internal_checkpoint"
VERSION = "v1beta1"  # of the device plugin API
