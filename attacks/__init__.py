"""Attacks, one to a file. Every file here is imported to find its attacks."""
