"""Data sets: by name, from files, or from a user's function."""
