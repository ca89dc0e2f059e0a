"""The protocols and value types that all predictors and front ends share."""
