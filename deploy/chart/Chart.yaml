apiVersion: v2
name: devplug
description: Hands each node's hardware to containers.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
