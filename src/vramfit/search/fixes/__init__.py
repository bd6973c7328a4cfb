"""What to change when a run does not fit, and how far it can grow when it does."""
