"""The plugin for the stock `iree-compile`: a C++ shim that hands the module to korch in a subprocess."""
