"""The trial in which each fast path proves itself on the user's GPU, and the choice that follows from it."""
