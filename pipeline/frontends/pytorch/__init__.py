"""The PyTorch front end: export, decompose, fold constants, and hand to IREE's importer."""
