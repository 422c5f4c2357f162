"""Classifiers, their parts and their training. Every file here is imported to find its models."""
