"""Scores a model file through the serving predictor, and reports on it."""
