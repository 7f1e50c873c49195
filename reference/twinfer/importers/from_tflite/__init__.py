"""TensorFlow Lite (LiteRT) flatbuffers."""
