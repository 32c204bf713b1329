"""Explaining a plan to a person."""
