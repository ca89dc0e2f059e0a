"""The classification heads that run without torch."""
