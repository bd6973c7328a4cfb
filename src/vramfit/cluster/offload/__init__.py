"""Chunked offload to host RAM, after Elixir (arXiv 2212.05339)."""
