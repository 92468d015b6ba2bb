"""Reads recordings. Nothing here needs torch or Lightning."""
