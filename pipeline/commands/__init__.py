"""The sub-commands of `korch`."""
