"""The fast engine: a small autograd over shapes that lists every allocation and free."""
