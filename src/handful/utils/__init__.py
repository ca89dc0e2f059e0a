"""Errors, atomic writes, the cache directory, downloads, progress and thread limits."""
