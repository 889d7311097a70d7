"""Models of remaining useful life (RUL)."""
