"""A device on which real libraries run with fake tensors, and the ledger of what they allocate."""
