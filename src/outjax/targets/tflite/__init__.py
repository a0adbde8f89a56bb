"""TFLite files: written directly as flatbuffers, and run in LiteRT."""
