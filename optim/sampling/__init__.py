"""Which samples make up a batch, and how many."""
