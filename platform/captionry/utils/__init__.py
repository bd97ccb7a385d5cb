"""Errors, formatting, events and devices."""
