"""What plugins are served to."""
