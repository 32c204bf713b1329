"""The architectures behind `models.py` that no library has, and the seeding of weights."""
