"""Layers that are faster on a CPU than torch's own, because their weights and their input's size never change."""
