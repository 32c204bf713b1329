"""Deciding whether a kernel or a whole module computes the right answer."""
