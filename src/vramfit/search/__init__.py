"""Searches over many estimates: the ranked sweep, and fixes."""
