"""The values that plugins and targets exchange: frozen, and checked when built."""
