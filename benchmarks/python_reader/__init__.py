"""Generated programs, really run and also read. What the reader reports must be what ran, or be unknown."""
