"""Runs whose cards share one model or one sequence without sharding it."""
