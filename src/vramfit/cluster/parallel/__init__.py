"""Data, tensor, pipeline and sharding layouts for Megatron-style engines."""
