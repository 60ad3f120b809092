"""How allocations are stored. Only the engine writes them."""
