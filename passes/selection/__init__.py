"""Choosing the cheapest set of kernels that computes a graph."""
