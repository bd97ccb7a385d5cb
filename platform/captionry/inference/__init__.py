"""Captioning with trained models."""
