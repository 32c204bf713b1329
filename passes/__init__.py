"""The passes, with the solver and the kernel generators. Nothing here touches a device or a file."""
