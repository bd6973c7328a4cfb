"""A pasted CUDA out-of-memory message: its figures, and what they say beside an estimate."""
