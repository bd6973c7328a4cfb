"""Reads a trainer that is about to train. Its libraries are already imported, so nothing here imports them first."""
