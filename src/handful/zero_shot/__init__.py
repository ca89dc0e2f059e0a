"""Zero-shot classification from class names or attributes, with or without examples."""
