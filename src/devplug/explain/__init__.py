"""What `devplug explain` reads: pod manifests, node files and the live node."""
