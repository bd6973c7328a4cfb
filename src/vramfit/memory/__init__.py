"""Timelines of allocations, their peaks, and their replay through the caching allocator."""
