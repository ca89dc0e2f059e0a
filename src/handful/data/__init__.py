"""Input handling: image decoding, file discovery and label tables."""
