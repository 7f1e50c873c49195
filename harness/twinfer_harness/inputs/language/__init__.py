"""Decoders to test, and the calls that follow one another on a decoder."""
