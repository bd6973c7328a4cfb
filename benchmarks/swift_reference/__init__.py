"""vramfit beside the real ms-swift, which trains tiny models on the CPU."""
