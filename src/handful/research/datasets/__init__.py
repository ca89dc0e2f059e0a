"""The public data sets: directory layouts, class splits, decoding and download."""
