"""The ONNX front end: read, specialize to static shapes, mend, and hand to IREE's importer."""
