"""Image decoding and preprocessing: from a file, PIL image or array to network input pixels."""
