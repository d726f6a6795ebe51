"""Evaluation of models and stored runs."""
