"""The client side of `devplug run`. Its imports are paid for at every launch."""
