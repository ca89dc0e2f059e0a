"""Few-shot learning methods, one module per paper."""
