"""Run directories, and training a recipe into one."""
