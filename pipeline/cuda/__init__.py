"""What touches an NVIDIA GPU."""
