"""Serves plugins through the kubelet's device plugin API."""
