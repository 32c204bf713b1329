"""Kernel generators."""
