"""Proves that a call of a step or of a module does the same again, and then skips its Python."""
