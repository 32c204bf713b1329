"""An H100 in software: a CUDA driver, and an emulator of PTX. Times on it mean nothing."""
