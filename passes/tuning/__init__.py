"""Searching the parameters of a kernel."""
