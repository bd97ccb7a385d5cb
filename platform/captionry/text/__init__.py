"""Tokenization, vocabularies, and captions as token ids."""
