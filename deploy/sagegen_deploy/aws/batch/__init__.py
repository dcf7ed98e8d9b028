"""Batch Transform: CreateTransformJob, and the checks of its input."""
