"""Known cards, and the memory that a run may use."""
