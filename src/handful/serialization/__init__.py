"""The model directory: its on-disk structs, its migrations and its atomic updates."""
