"""Active learning: selecting images from an unlabelled pool, and storing their annotations."""
