"""Text-guided attention (Mun, Cho and Han 2017)."""
