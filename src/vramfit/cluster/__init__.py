"""Plans for other engines: parallel layouts and offload chunks."""
