"""What a CUDA device does differently from the CPU that a trace runs on."""
