"""Find the fine-tuning configurations that fit on a GPU, without the GPU."""
