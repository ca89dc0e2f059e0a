"""Recipes: their schema, validation and loading, and the recipes shipped with the package."""
