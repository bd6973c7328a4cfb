"""Model specs: their schema, the catalog, and the formats that they are read from."""
