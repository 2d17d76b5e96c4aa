"""Bytes at a location, behind one small protocol."""
