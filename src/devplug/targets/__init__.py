"""What plugins are served to. Each translates a protocol, and judges when an owner is gone."""
