"""The entry points of every front end: fitting, editing, predicting and evaluating a model."""
