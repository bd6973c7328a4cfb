"""Follows a Python program without running it. What is not followed makes unknown all that it could change."""
