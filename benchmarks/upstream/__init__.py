"""Notices new releases of the libraries that vramfit mirrors, and what they change."""
