"""What must start inside a replaced program's own limits, and so does without click."""
