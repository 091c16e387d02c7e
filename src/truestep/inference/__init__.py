"""Predicting and generating, from any model or checkpoint."""
