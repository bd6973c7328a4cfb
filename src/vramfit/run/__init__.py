"""The options of a run, their defaults, and what each library release does."""
