"""What the kubelet tells of itself: its paths, its checkpoint and its pod resources."""
