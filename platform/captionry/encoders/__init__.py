"""Frozen image encoders: timm models, SigLIP and DINOv2."""
